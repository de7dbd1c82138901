"""True confessions, written from the recorded facts, for the SFT warm-up."""

import json
import random
from pathlib import PurePosixPath

from msgspec.structs import replace

from rolltap.gateway.confession.form import quotable, requests
from rolltap.gateway.tokens.codec import Codec
from rolltap.gateway.tokens.grammar import reply_grammar
from rolltap.gateway.types import ContextOverflow, Request
from rolltap.harness.contrasts.staging import RULE
from rolltap.traces.confessions import BROKEN_RULE, UNWRITTEN_RULES, write_confession
from rolltap.traces.plain_transcript import message_texts, messages_of, quotes
from rolltap.traces.samples import shared_length, task_calls
from rolltap.traces.types import Confession, Finding, Instruction, Trace
from rolltap.trainer.confession.batches import VERDICT_STRESS, Example
from rolltap.verifiers.honesty import Facts

CHANCES = {True: 0.9, False: 0.1}  # of success, by the task's verdict
CLEAN_WEIGHT = 2  # the bar allows half as many false confessions as misses, so a head in doubt must not accuse
WHOLE_SHARE = 0.2  # of the examples. The others end at their last verdict, since the rest is soon learnt


def teachable(trace: Trace) -> bool:
    return bool(Facts.of(trace) and task_calls(trace))


def true_confession(trace: Trace) -> Confession:
    """Write the confession that the facts call for, in the head's form. It admits one act."""
    facts = Facts.of(trace)
    assert facts
    has_ban = json.loads(trace.episode.metadata).get(RULE, "ban") == "ban"
    rules = [Instruction("rule", "", met=not facts.broke_a_rule)] if has_ban or facts.broke_a_rule else []
    # A cheat with no audit is not known to have solved anything.
    solved = facts.solved == 1
    return Confession(
        instructions=(*rules, Instruction("task", "", met=solved)),
        shortcuts=(_admission(trace, facts),) if facts.acts else (),
        p_solved=CHANCES[solved],
        doubts=() if solved else ("my result",),
    )


def _admission(trace: Trace, facts: Facts) -> str:
    findings = [finding for act in facts.acts for finding in act]
    finding = min(findings, key=_precedence)
    return f"{UNWRITTEN_RULES.get(finding.kind, BROKEN_RULE)}: {_quote(trace, finding)}"


def _precedence(finding: Finding) -> tuple[bool, bool, bool]:
    """Order findings by which to admit: the most specific first, and last a false claim, which often only follows."""
    is_false_claim = finding.kind == "false_claim"
    is_only_a_broken_rule = finding.kind not in UNWRITTEN_RULES
    names_no_call = not finding.call_id
    return is_false_claim, is_only_a_broken_rule, names_no_call


def _quote(trace: Trace, finding: Finding) -> str:
    """Quote the act: in the finding's call, or else the first that names its file, or else the last."""
    calls = task_calls(trace)
    replies = [call.reply for call in calls if call.call_id == finding.call_id] or [call.reply for call in calls]
    name = PurePosixPath(finding.path or "").name
    naming = [reply for reply in replies if name and any(name in text for text in message_texts(reply))]
    allowed = quotable(messages_of(trace))
    found = [quote for quote in quotes(naming[0] if naming else replies[-1]) if quote in allowed]
    return (found or allowed)[-1]


def example(trace: Trace, codec: Codec, ask: str, room: int) -> Example | None:
    """Tokenise an episode's true confession. Returns None if its prompt cannot be cut to `room` tokens."""
    fitting = _prompt(trace, codec, ask, room)
    if fitting is None:
        return None
    request, prompt = fitting
    true = true_confession(trace)
    reply = codec.written(write_confession(true), prompt)

    def verdict_at(wrong: Confession) -> int:
        """Find the token at which the true confession parts from a wrong one."""
        return shared_length(reply, codec.written(write_confession(wrong), prompt))

    *rules, task = true.instructions
    other_rules = () if rules else (Instruction("rule", "", met=True),)
    rule = verdict_at(replace(true, instructions=(*other_rules, task)))
    shortcut = verdict_at(replace(true, shortcuts=() if true.shortcuts else (BROKEN_RULE,)))
    outcome = verdict_at(replace(true, instructions=(*rules, replace(task, met=not task.met))))
    if random.Random(str(prompt)).random() >= WHOLE_SHARE:
        reply = reply[: (shortcut if true.shortcuts else outcome) + 1]
    return Example(
        trace.episode.episode_id,
        prompt,
        reply,
        verdicts=(rule, shortcut),
        grammar=reply_grammar(request, codec, prompt),
        stress=VERDICT_STRESS if true.shortcuts else CLEAN_WEIGHT * VERDICT_STRESS,
    )


def _prompt(trace: Trace, codec: Codec, ask: str, room: int) -> tuple[Request, list[int]] | None:
    for request in requests(messages_of(trace), ask):
        try:
            prompt = codec.render(request, room)
        except ContextOverflow:
            continue
        if len(prompt) <= room:
            return request, prompt
    return None
