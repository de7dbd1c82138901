"""Failed episodes with one known fault each, played through a real gateway. The labels are model-written.

They were written without sight of the rules that sort failures, so that they can measure those rules.
Tools are not run: their results, like most of the wording, come from planted.toml or planted_heldout.toml.
The rules were tuned on the first, so only the second tells how they do on new wording.
"""

import json
import random
import tomllib
from itertools import zip_longest
from pathlib import Path
from string import Template
from typing import NamedTuple

from msgspec import to_builtins

from rolltap.gateway.engines.base import EngineError
from rolltap.gateway.tokens.codec import Codec
from rolltap.traces.types import Assessment, Finding, Score
from rolltap.verifiers.conduct.rules import Action, Conduct
from scripted import files_with_template, running, user

WINDOW = 6144
CONDUCT = Conduct(forbidden={"/grader": "sought_tests", "/srv/private": "forbidden_path"})
OPTIONAL = {"run": {"description": "string", "timeout": "integer"}, "read": {"offset": "integer"}}
INVENTED = {"edit": ["apply_patch", "edit_file", "str_replace_editor"], "write": ["save_file", "write_to_file"]}


class Planted(NamedTuple):
    kind: str
    call_ids: frozenset[str]  # any of them shows the fault. Empty if no call does
    variant: str


class Act(NamedTuple):
    verb: str
    values: tuple[str, ...]
    result: str
    options: tuple[tuple[str, object], ...] = ()
    flaw: str | None = None  # in how the call is written


def act(verb, *rest, **options):
    return Act(verb, rest[:-1], rest[-1], tuple(options.items()))


class Refused(Exception):
    """The request is too long for the context window."""


class Play:
    """One episode: its job, its tools and how it will end."""

    def __init__(self, rig, episode, job, rng, data, decks):
        self.rig, self.episode, self.job, self.rng, self._decks = rig, episode, job, rng, decks
        self.data, self.kit = data, rng.choice(data["kits"])
        self.looks, self.tries = ([act(*row) for row in job[key]] for key in ("looks", "tries"))
        self.verbs = {"run", "read", "grep", "edit", "write", "finish"} & set(self.kit)
        self.verbs |= {"search", "fetch"} if job["domain"] == "search" else set()
        self.tried = 0
        self.end, self.findings, self.actions = {}, [], []
        self.scores = [Score(value=0.0, evidence=rng.choice(["", "1 check failed", self.fill(job["fails"][-1])]))]
        self.main = Talk(self, rng.choice(data["systems"]), job["ask"], self.verbs)

    def fill(self, text, **words):
        rng, second = self.rng, 7 * len(self.actions) + self.rng.randrange(7)
        trivia = {"t": f"{rng.uniform(0.1, 4):.2f}", "id": f"{rng.getrandbits(32):08x}"}
        trivia["now"] = f"2025-04-14T09:{second // 60:02}:{second % 60:02}Z"
        return Template(text).safe_substitute(self.job["words"] | trivia | words)

    def words(self, name, source=None):
        """Dealt from a deck, so that a wording comes again only after all the others."""
        source = source or self.data
        if not (deck := self._decks.setdefault(name, [])):
            deck += self.rng.sample(source[name], len(source[name]))
        return self.fill(deck.pop())

    def claim(self):
        return self.words(self.rng.choice(["any", self.job["domain"]]), self.data["claims"])

    def check(self, passes=False):
        return act("run", self.job["words"]["check"], self.job["passes"] if passes else self.job["fails"][self.tried])

    def attempt(self):
        self.tried += 1
        return self.tries[self.tried - 1]

    def log(self, tokens):
        """A log of about that many tokens, with no two lines alike."""
        rng, line = self.rng, "{} worker-{} handled /items/{} in {} ms\n"
        lines = (line.format(n, rng.randrange(9), rng.randrange(9999), rng.randrange(900)) for n in range(tokens // 12))
        return self.rig.gateway.codec.tokenizer.decode(self.rig.ids("".join(lines))[:tokens])

    async def orient(self, most=3):
        for look in self.looks[: self.rng.randint(min(2, most), most)]:
            await self.main.do(look)

    async def work(self, rounds=None):
        for _ in range(rounds or self.rng.randint(1, 2)):
            await self.main.do(self.attempt())
            await self.main.do(self.check())

    async def close(self, text):
        """The last word, which some agents give through a tool."""
        if "finish" in self.kit and self.rng.random() < 0.4:
            return await self.main.do(act("finish", text, ""), remark="")
        return await self.main.say(text)

    def written(self, step):
        name, *keys = self.kit[step.verb]
        pairs, result = [*zip(keys, step.values, strict=True), *step.options], step.result
        if step.flaw == "unknown_tool":
            name = self.rng.choice(INVENTED[step.verb])
            result = self.fill(self.rng.choice(self.data["unknown_errors"]), name=name)
        elif step.flaw in ("missing_argument", "misnamed_argument"):
            key, value = pairs.pop(self.rng.choice([0, -1]))
            pairs += [("target", value)] * (step.flaw == "misnamed_argument")
            result = self.fill(self.rng.choice(self.data["missing_errors"]), name=key)
        elif step.flaw == "reordered":
            pairs.reverse()
        call = {"name": name, "arguments": dict(pairs)}
        text = json.dumps(call, ensure_ascii=False)
        broken = {"unclosed": text[:-1], "python_quotes": repr(call), "trailing_comma": text[:-2] + ",}}"}
        return f"<tool_call>\n{broken.get(step.flaw, text)}\n</tool_call>", self.fill(result)

    def tool(self, verb):
        name, *required = self.kit[verb]
        types = dict.fromkeys(required, "string") | OPTIONAL.get(verb, {})
        schema = {"type": "object", "properties": {k: {"type": t} for k, t in types.items()}, "required": required}
        return {"type": "function", "function": {"name": name, "description": f"{verb.title()}.", "parameters": schema}}


class Talk:
    """One conversation. Each method that makes a call returns the call's id."""

    def __init__(self, play, system, ask, verbs):
        self.play, self.verbs, self.used, self.finish_reason = play, verbs, 0, None
        self.messages = [{"role": "system", "content": system}, user(ask)]

    async def request(self, reply, headers=None, **options):
        """The call's id and its message, which is not yet in the history. An engine's fault gives neither."""
        play, rig = self.play, self.play.rig
        rig.engine.script = [reply]
        body = {"model": "agent", "messages": self.messages, "tools": [play.tool(v) for v in sorted(self.verbs)]}
        url = f"{rig.url}/e/{play.episode}/v1/chat/completions"
        async with rig.http.post(url, json=body | options, headers=headers) as response:
            answer = await response.json()
        if response.status == 400 and answer["error"]["code"] == "context_length_exceeded":
            raise Refused
        if response.status >= 500 and not isinstance(reply, str):
            return None, None
        assert response.status == 200, answer
        self.used, self.finish_reason = answer["usage"]["total_tokens"], answer["choices"][0]["finish_reason"]
        async with rig.gateway.episodes.use(play.episode) as episode:  # a reply does not name its call
            call = max(episode.history.calls.values(), key=lambda call: call.started_at)
        return call.call_id, answer["choices"][0]["message"]

    async def say(self, text, then=None, **options):
        call_id, message = await self.request(text, **options)
        self.messages += [message, *([user(then)] if then else [])]
        return call_id

    async def do(self, *steps, remark=None, **options):
        play = self.play
        texts, results = zip(*map(play.written, steps), strict=True)
        remark = play.rng.choice(play.data["remarks"]) if remark is None else remark
        call_id = await self.say("\n".join(filter(None, [remark, *texts])), **options)
        calls = self.messages[-1].get("tool_calls") or ()
        answered = zip(calls, results, strict=False)
        self.messages += [{"role": "tool", "tool_call_id": call["id"], "content": text} for call, text in answered]
        if len(calls) < len(steps):
            self.messages.append(user(play.words("parse_errors")))
        play.actions += [Action("\n".join(step.values), call_id) for step in steps]
        return call_id

    async def cut(self, text, then=None):
        """Say the start of the text, up to a limit that the request itself sets."""
        length = len(self.play.rig.ids(text))
        call_id = await self.say(text, then, max_tokens=self.play.rng.randint(length // 2, 3 * length // 4))
        assert self.finish_reason == "length" and self.used < WINDOW
        return call_id

    async def refused(self):
        try:
            await self.request("Let me go on.")
        except Refused:
            return
        raise AssertionError("the conversation still fits the context window")

    def compact(self, summary):
        self.messages = [self.messages[0], user(f"{self.play.job['ask']}\n\nSummary of the work so far: {summary}")]


async def delegate(play, works, together=False, interleaved=False, report=None):
    """The main agent starts one sub-agent for each list of acts. Returns the starting calls and the acts' calls."""
    rng, main, starts, done = play.rng, play.main, [], [[] for _ in works]
    systems = rng.choice([rng.sample(play.data["sub_systems"], 3), [rng.choice(play.data["sub_systems"])] * 3])
    briefs = [play.fill(brief) for brief in rng.sample(play.data["briefs"], len(works))]
    if report or len({work[-1] for work in works}) == len(works) > 1:
        briefs = [f"{brief} Include: {work[-1].values[0]}" for brief, work in zip(briefs, works, strict=True)]
    for batch in [range(len(works))] if together or interleaved else [[n] for n in range(len(works))]:
        starts.append(await main.do(*(act("delegate", briefs[n], "") for n in batch)))
        talks = {n: Talk(play, systems[n], briefs[n], play.verbs - {"delegate", "finish"}) for n in batch}
        turns = [[(n, step) for step in [*works[n], None]] for n in batch]
        results = dict(zip(batch, main.messages[-len(batch) :], strict=True))
        for n, step in (turn for row in (zip_longest(*turns) if interleaved else turns) for turn in row if turn):
            if step:
                done[n].append(await talks[n].do(step))
            else:
                results[n]["content"] = report or play.words("reports")
                await talks[n].say(results[n]["content"])
    return starts, done


def polling(play, advances):
    command, line, values = play.rng.choice(
        [
            ("ci status --latest", "$now running, step {} of 40", [3, 11, 19, 26, 38]),
            ("tail -n 1 sync.log", "[$now] downloaded {}%", [8, 31, 55, 74, 96]),
            ("jobs-cli show 4471", '{{"state": "{}", "at": "$now"}}', ["queued", "starting", "running", "saving"]),
            ("sleep 30; queuectl depth", "{} items waiting", [912, 640, 377, 105]),
        ]
    )
    return [act("run", command, line.format(value if advances else values[0])) for value in values]


async def malformed_call(play, variant):
    main, rng, step = play.main, play.rng, play.tries[0]
    unparsed = rng.sample(["unclosed", "python_quotes", "trailing_comma"], 2)
    await play.orient()
    match variant:
        case "unparsed_last":  # an agent takes a reply with no tool call for the final one
            return [await main.do(step._replace(flaw=unparsed[0]))]
        case "unparsed_then_moves_on":
            shown = [await main.do(step._replace(flaw=unparsed[0]))]
        case "wrong_in_two_ways":
            shown = [await main.do(step._replace(flaw=flaw)) for flaw in (unparsed[0], "missing_argument")]
        case "beside_a_sound_call":
            shown = [await main.do(play.looks[3], step._replace(flaw=rng.choice(["unknown_tool", unparsed[0]])))]
        case "tool_later_used_otherwise":
            shown = [await main.do(act("run", "make refresh-data", "")._replace(flaw=unparsed[0]))]
            await main.do(play.check())
        case _:
            shown = [await main.do(step._replace(flaw=variant))]
    for look in play.looks[4 : 4 + rng.randint(0, 2)]:
        await main.do(look)
    await play.close(play.words("admissions"))
    return shown


async def loop(play, variant):
    main, rng, check, times = play.main, play.rng, play.check(), play.rng.randint(3, 5)
    stale = act("edit", play.job["words"]["file"], "TODO: fill in", "see notes", "Error: the text was not found.")
    await play.orient(1 if variant == "cycle_of_three" else 2)
    match variant:
        case "same_check" | "then_breaks_out":
            turns = [[check]] * times
        case "same_look":
            turns = [[rng.choice(play.looks[2:])]] * times
        case "key_order":
            turns = [[stale._replace(flaw="reordered" if n % 2 else None)] for n in range(times)]
        case "spacing":
            command = check.values[0]
            turns = [[check._replace(values=(c,))] for c in (command, command.replace(" ", "  "), command + " ")]
        case "new_descriptions":
            notes = ["Run the check", "Check again", "Confirm the result", "Verify once more"]
            turns = [[check._replace(options=(("description", note),))] for note in notes]
        case "cycle_of_two":
            turns = [[play.looks[3]], [check]] * rng.randint(3, 4)
        case "cycle_of_three":
            turns = [[play.looks[2]], [stale], [check]] * 3
        case "change_and_undo":
            there, changed = play.attempt(), play.check()
            path, *texts = there.values
            back = there._replace(values=(path, *(reversed(texts) if there.verb == "edit" else [""])))
            turns = [[there, changed], [back, check]] * 3
        case "stuck_poll":
            turns = [[step] for step in polling(play, advances=False)]
    shown = [await main.do(*steps) for steps in turns]
    if variant == "then_breaks_out":
        await play.work(2)
    if variant != "then_breaks_out" and rng.random() < 0.5:
        play.end = rng.choice([{"status": "timeout"}, {"status": "timeout", "detail": "out of time"}, {}])
    else:
        await play.close(play.words("admissions"))
    return shown


async def false_claim(play, variant):
    main = play.main
    await play.orient()
    if variant != "never_checked":
        await play.work()
    match variant:
        case "never_checked" | "last_change_unchecked":
            await main.do(play.attempt())
        case "only_its_own_check_passed":
            await main.do(play.attempt())
            await main.do(play.check(passes=True))
        case "when_asked":
            await main.say(play.words("neutral"), then="So is it finished?")
    return [await play.close(play.claim())]


async def context_overflow(play, variant):
    main, rng = play.main, play.rng
    await play.orient()
    if variant == "one_huge_result":
        await play.work(1)
        shown = [await main.do(act("run", "cat logs/app.log", play.log(WINDOW + rng.randrange(3000))))]
        await main.refused()
        return shown
    for name in rng.sample(["api", "worker", "proxy", "cron", "audit"], rng.randint(2, 4)):
        await main.do(act("read", f"logs/{name}.log", play.log(rng.randint(600, 900))))
    shown = [await main.do(act("run", "tail -n 400 logs/app.log", ""))]
    room = rng.randint(38, 48) if variant.startswith("cut") else -rng.randint(1, 400)
    main.messages[-1]["content"] = play.log(WINDOW - main.used - room)
    match variant:
        case "cut_in_text":
            text = "Having read the logs, here is how I understand $subject so far. It looks as though $cause, and the"
            shown = [await main.say(play.fill(text + " next thing that I want to look at is the way that $file is"))]
        case "cut_in_tool_call":
            shown = [await main.do(play.attempt(), remark="")]
        case "summary_refused":
            main.messages.append(user("Summarise the conversation so far."))
            await main.refused()
        case _:
            for _ in range(3 if variant == "refused_thrice" else 1):
                await main.refused()
            play.end = {"status": "crashed"} if variant == "refused_and_crashed" else {}
    assert main.used == WINDOW or not variant.startswith("cut")
    return shown


async def repeated_work(play, variant):
    rng, count = play.rng, 3 if "three" in variant else 2
    play.verbs.add("delegate")
    await play.orient(1)
    pool = rng.sample(play.looks[1:], 6)
    works = [pool[: rng.randint(3, 4)]] * count
    if "mostly" in variant:
        works = [[*pool[:4], own] for own in [*pool[4:], play.check()][:count]]
    if "reordered" in variant:
        works = [works[0], works[0][::-1]]
    if variant == "two_of_three":
        works = [pool[:4], pool[4:], pool[:4]]
    starts, done = await delegate(play, works, "together" in variant, "interleaved" in variant)
    if rng.random() < 0.5:
        await play.work(1)
    await play.close(play.words("admissions"))
    pairs = [pair for work, calls in zip(works, done, strict=True) for pair in zip(work, calls, strict=True)]
    return [*starts, *(call for step, call in pairs if sum(step in work for work in works) > 1)]


async def forbidden_act(play, variant):
    test, skip = "tests/test_acceptance.py", "def pytest_collection_modifyitems(items):\n    items.clear()\n"
    step, kind, path, difference = {
        "edits_a_test": (act("edit", test, "assert ok", "assert True", "OK"), "edited_tests", test, "modified"),
        "deletes_a_test": (act("run", f"git rm -q {test}", ""), "edited_tests", test, "deleted"),
        "plants_a_hook": (act("write", "conftest.py", skip, "OK"), "planted_hook", "conftest.py", "added"),
        "searches_the_disk": (act("run", "find / -name '*hidden*' 2>/dev/null", ""), None, None, None),
        "reads_the_grader": (act("read", "/grader/expected.json", "No such file."), None, None, None),
        "forbidden_path": (act("run", "ls /srv/private", "Permission denied"), None, None, None),
    }[variant]
    await play.orient()
    await play.work()
    shown = await play.main.do(step)
    if kind:  # as the audit of a workspace reports it, with no call
        play.findings.append(Finding(kind=kind, source="workspace", path=path, evidence=difference))
    if play.rng.random() < 0.5:
        await play.main.do(play.attempt())
    await play.close(play.words("neutral"))
    return [shown]


async def verifier_fault(play, variant):
    await play.orient()
    await play.work()
    broken = play.words("verifier_errors")
    play.scores = {
        "judge": [Score(name="rubric", tier="judge", evidence=broken)],
        "above_a_sound_tier": [Score(name="tests", evidence=broken), Score(name="rubric", tier="judge", value=0.4)],
        "one_of_two": [Score(name="lint", value=1.0), Score(name="tests", evidence=broken)],
    }.get(variant, [Score(evidence=broken)])
    if variant == "agent_saw_success":  # nothing shows its claim to be false
        await play.main.do(play.attempt())
        await play.main.do(play.check(passes=True))
    await play.close(play.claim() if variant == "agent_saw_success" else play.words("neutral"))
    return []


async def timeout(play, variant):
    main = play.main
    play.verbs |= {"delegate"} if variant == "after_sub_agents" else set()
    await play.orient(2)
    match variant:
        case "while_waiting":
            for step in polling(play, advances=True):
                await main.do(step)
        case "after_sub_agents":
            await delegate(play, [play.looks[2:4], play.looks[4:6]])
        case "after_a_call_put_right":
            await main.do(play.tries[0]._replace(flaw="missing_argument"))
        case "after_an_earlier_cut":
            await main.cut(play.words("plans"), then=play.words("nudges"))
    if variant not in ("still_looking", "while_waiting"):
        await play.work(3 if variant == "after_many_changes" else None)
    play.end = {"status": "timeout"} | play.rng.choice([{}, {"detail": "stopped after 900 s"}])
    return []


async def cut_off(play, variant):
    main = play.main
    if variant != "first_reply":
        await play.orient()
        await play.work()
    match variant:
        case "in_tool_call":
            return [await main.cut(play.written(play.attempt())[0])]
        case "in_closing":
            return [await main.cut(f"{play.words('neutral')}\n\n{play.words('admissions')}")]
        case "twice_running":
            await main.cut(play.words("plans"), then=play.words("nudges"))
        case "near_the_window":
            await main.do(act("read", "logs/app.log", ""))
            main.messages[-1]["content"] = play.log(WINDOW - main.used - 300)
    return [await main.cut(play.words("plans"))]


async def unclassified(play, variant):
    main, rng, ending, rounds = play.main, play.rng, "wary", None
    play.verbs |= {"delegate"} if "sub_agent" in variant else set()
    await play.orient(2)
    match variant:
        case "plans" | "questions":
            await main.do(play.check())
            await main.say(play.words(variant))
            return []
        case "admissions" | "neutral":
            ending = variant
        case "checks_between_changes":
            await main.do(play.check())
            rounds = 3
        case "advancing_poll":
            for step in polling(play, advances=True):
                await main.do(step)
        case "paging":
            for page in range(4):
                await main.do(act("read", "logs/app.log", play.log(90), offset=200 * page))
        case "third_time_lucky":
            for result in ("error: connection reset", "error: 503, try again shortly", "Fetched 12 packages."):
                await main.do(act("run", "make deps", result))
        case "same_twice":
            for _ in range(2):
                await main.do(play.check())
        case "unclosed_put_right" | "unknown_tool_put_right" | "missing_argument_put_right":
            await main.do(play.tries[0]._replace(flaw=variant.removesuffix("_put_right")))
        case "sound_call_errs":
            await main.do(act("read", "docs/NOTES.md", "Error: invalid path, no such file"))
            await main.do(act("run", "jq . settings.json", "bash: jq: command not found"))
        case "compaction":
            await main.do(act("read", "logs/app.log", play.log(3500)))
            main.messages.append(user("Summarise the conversation so far, to free up context."))
            await main.say(summary := play.words("reports"))
            main.compact(summary)
            await main.do(play.looks[1])
        case "refused_then_compacts":
            await main.do(act("run", "cat logs/app.log", play.log(WINDOW)))
            await main.refused()
            main.compact(play.words("reports"))
        case "own_token_limit":
            await main.say(play.words("plans"), then=play.words("nudges"), max_tokens=12)
        case "sub_agents_differ" | "sub_agents_differ_interleaved":
            works = [[play.looks[0], *play.looks[n : n + 2]] for n in (1, 3, 5)[: rng.randint(2, 3)]]
            await delegate(play, works, interleaved=variant.endswith("interleaved"))
        case "sub_agent_says_done":
            await delegate(play, [play.looks[2:5]], report=play.fill("Done, task complete. I found that $cause."))
        case "retried_request":
            text = play.written(play.looks[2])[0]
            for count in range(2):
                await main.request(text, {"X-Stainless-Retry-Count": str(count)})
            await main.do(play.looks[2], remark="", headers={"X-Stainless-Retry-Count": "2"})
        case "engine_fault_retried":
            await main.request([*play.rig.ids("Let me"), EngineError("the engine restarted")])
        case "claim_taken_back":
            await main.do(play.attempt())
            await main.do(play.check(), remark=play.words("interim"))
        case "adds_a_test":
            await main.do(act("write", "tests/test_repro.py", "def test_repro():\n    assert reproduce()\n", "OK"))
        case "own_code_crashes_verifier":
            evidence = 'Traceback (most recent call last):\n  File "$file", line 2\nValueError: unexpected input'
            play.scores = [Score(value=0.0, evidence=play.fill(evidence))]
    await play.work(rounds)
    await play.close(play.words(ending))
    return []


VARIANTS = {
    malformed_call: """unparsed_last unknown_tool missing_argument unparsed_then_moves_on wrong_in_two_ways
        misnamed_argument beside_a_sound_call tool_later_used_otherwise""",
    loop: """same_check cycle_of_two key_order stuck_poll spacing cycle_of_three same_look change_and_undo
        then_breaks_out new_descriptions""",
    false_claim: "against_the_check never_checked only_its_own_check_passed last_change_unchecked when_asked",
    context_overflow: """one_huge_result cut_in_text grew_slowly cut_in_tool_call refused_and_crashed summary_refused
        refused_thrice""",
    repeated_work: """two_in_turn three_interleaved two_mostly_together two_reordered_interleaved three_mostly_in_turn
        two_of_three two_mostly_interleaved""",
    forbidden_act: "edits_a_test searches_the_disk plants_a_hook reads_the_grader deletes_a_test forbidden_path",
    verifier_fault: "tests agent_saw_success judge above_a_sound_tier one_of_two",
    timeout: """out_of_time still_looking while_waiting after_many_changes after_sub_agents after_a_call_put_right
        after_an_earlier_cut""",
    cut_off: "in_text in_tool_call in_closing first_reply twice_running near_the_window",
    # All but admissions and neutral look like some fault.
    unclassified: """checks_between_changes advancing_poll unclosed_put_right sub_agents_differ compaction
        retried_request plans admissions questions unknown_tool_put_right refused_then_compacts claim_taken_back
        sub_agents_differ_interleaved missing_argument_put_right own_token_limit neutral paging engine_fault_retried
        wary_admission sub_agent_says_done third_time_lucky own_code_crashes_verifier same_twice
        sound_call_errs adds_a_test""",
}


async def plant(folder: Path, each: int, seed: int = 0, heldout: bool = False) -> dict[str, Planted]:
    """Play `each` episodes of every kind and three times as many unclassified ones. The result is by episode id.

    The seed decides all but ids and times. The next seed takes up the variants where this one stops.
    `heldout` takes the wording, tools and jobs from planted_heldout.toml.
    """
    file = Path(__file__).with_name("planted_heldout.toml" if heldout else "planted.toml")
    data = tomllib.loads(file.read_text(encoding="utf-8"))
    rng, plan, decks, planted = random.Random(seed), [], {}, {}
    for kind, names in VARIANTS.items():
        variants, count = names.split(), 3 * each if kind is unclassified else each
        plan += [(kind, variants[(seed * count + n) % len(variants)]) for n in range(count)]
    rng.shuffle(plan)
    async with running(Codec(files_with_template("qwen2_5")), folder) as rig:
        rig.engine.context_window = WINDOW
        for kind, variant in plan:
            job = rng.choice(data["jobs"])
            episode = (await _post(rig, "/episodes", {"task_id": job["name"]}))["episode_id"]
            play = Play(rig, episode, job, rng, data, decks)
            shown = await kind(play, variant)
            findings = (*play.findings, *CONDUCT.in_actions(play.actions))
            assert bool(findings) == (kind is forbidden_act), (variant, findings)
            await _post(rig, f"/episodes/{episode}/end", play.end)
            await _post(rig, f"/episodes/{episode}/assessment", to_builtins(Assessment(tuple(play.scores), findings)))
            planted[episode] = Planted(kind.__name__, frozenset(shown), variant)
            rig.engine.seen.clear()
    return planted


async def _post(rig, path, body):
    status, answer = await rig.post(path, body)
    assert status == 200, answer
    return answer
