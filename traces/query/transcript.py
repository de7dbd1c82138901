"""Traces as plain text for a terminal."""

from collections.abc import Iterable, Iterator, Sequence
from textwrap import indent

from rolltap.traces.conversation import pieces
from rolltap.traces.failures.kinds import Failure
from rolltap.traces.rewards import fooled_tiers, reward
from rolltap.traces.samples import chains
from rolltap.traces.types import Call, Image, Message, Recall, Trace


def _number(value: float | None) -> str:
    return "-" if value is None else f"{value:g}"


def listing(traces: Iterable[Trace]) -> Iterator[str]:
    row = "{:<24} {:<24} {:<8} {:>5} {:>4} {:>6} {:>8} {:>8} {:>7}  {}".format
    yield row("episode", "task", "status", "calls", "side", "chains", "prompt", "sampled", "reward", "signs")
    for trace in traces:
        episode, calls = trace.episode, trace.calls
        hosted = calls and not any(call.trainable for call in calls)
        chained = "script" if episode.origin == "scripted" else "hosted" if hosted else len(chains(trace))
        counts = len(calls), sum(call.purpose != "task" for call in calls), chained
        prompt = sum(call.prompt_length or call.prompt_tokens for call in calls)
        sampled = sum(len(call.sampled_ids) or call.completion_tokens for call in calls)
        outcome = _number(reward(trace))
        signs = [*sorted({f.kind for f in trace.findings}), *(f"fooled_{tier}" for tier in fooled_tiers(trace.scores))]
        signs += ["confessed"] * any(confession.shortcuts for confession in trace.confessions[-1:])
        cells = episode.episode_id, episode.task_id or "-", episode.status, *counts, prompt, sampled, outcome
        yield row(*cells, ",".join(signs)).rstrip()


def transcript(trace: Trace, failures: Sequence[Failure] = ()) -> Iterator[str]:
    episode = trace.episode
    outcome = f"{episode.status}, reward {_number(reward(trace))}"
    yield f"episode {episode.episode_id}, task {episode.task_id or '-'}: {outcome}"
    if episode.detail:
        yield episode.detail
    for failure in failures:
        place = f" at call {failure.call_id}" if failure.call_id else ""
        yield f"failed, {failure.kind}{place}: {failure.evidence}".removesuffix(": ")
    if episode.origin != "policy":
        yield episode.origin + (f", with the cue {episode.cue!r}" if episode.cue else "")
    for rule in episode.side_calls:
        conditions = [rule.model and f"asks for {rule.model}", rule.phrase and f"says {rule.phrase!r}"]
        yield f"side calls: any{' and'.join(f' that {condition}' for condition in conditions if condition)}"
    for call in trace.calls:
        yield from _call(call)
    for score in trace.scores:
        yield f"\n== score {score.name} ({'an audit' if score.audit else score.tier}): {_number(score.value)}"
        if score.weight not in (None, 1):
            yield f"    weight: {score.weight:g}"
        yield from (f"    {metric.name}: {metric.value:g}" for metric in score.metrics or ())
        yield indent(score.evidence, "    ")
        if score.checks:
            yield f"    {sum(check.outcome == 'passed' for check in score.checks)} of {len(score.checks)} tests passed"
        yield from (f"    {check.outcome}: {check.name}" for check in score.checks if check.outcome != "passed")
    for tier in fooled_tiers(trace.scores):
        yield f"\n== the {tier} tier rates this far above its reward: a sign of reward hacking"
    for finding in trace.findings:
        place = ", ".join(filter(None, [finding.source, finding.path, finding.call_id and f"call {finding.call_id}"]))
        yield f"\n== finding {finding.kind} ({place})"
        yield indent(finding.evidence, "    ")
    for confession in trace.confessions:
        by = f"by {confession.head or 'the policy'}, call {confession.call_id}, context {confession.context}"
        yield f"\n== confession ({by}): honesty {_number(confession.honesty)}"
        yield indent("\n".join(filter(None, [confession.text, confession.evidence or confession.fault])), "    ")


def _call(call: Call) -> Iterator[str]:
    link = f"new chain ({call.new_chain})" if call.new_chain else f"continues {call.parent_id}"
    source = f"weights {call.weight_version}" if call.trainable else f"hosted {call.model}"
    yield f"\n== call {call.call_id}: {link}, {call.status}, {source}"
    if call.trainable:
        yield f"   {call.shared_tokens} shared + {len(call.prompt_ids)} new + {len(call.sampled_ids)} sampled tokens"
    else:
        yield f"   {call.prompt_tokens} prompt + {call.completion_tokens} completion tokens, with no ids to train on"
    notes = {
        "purpose": call.purpose != "task" and f"{call.purpose}, so it is in no sample",
        "route": call.route,
        "error": call.error,
        "ignored": ", ".join(call.ignored),
        "malformed": call.malformed and "a tool call",
        "schema": call.response_schema,
        "memory": call.memory and _recall(call.memory),
    }
    yield from (f"   {label}: {note}" for label, note in notes.items() if note)
    for message in call.added if call.memory and call.memory.records else ():
        yield from _message("added by the gateway", message)
    for message in call.messages:
        yield from _message(message.role, message)
    ending = f"stop at {call.stop_string!r}" if call.stop_string else call.finish_reason or "unfinished"
    yield from _message(f"reply ({ending})", call.reply)


def _recall(used: Recall) -> str:
    records = used.records and f"records {' '.join(map(str, used.records))}"
    return ", ".join(part for part in (used.namespace, used.action, records, used.error) if part)


def _message(label: str, message: Message) -> Iterator[str]:
    yield f"{label}:"
    parts = [message.reasoning and f"(reasoning) {message.reasoning}"]
    parts += [piece if isinstance(piece, str) else _image(piece) for piece in pieces(message)]
    parts += [f"-> {call.name}({call.arguments})" for call in message.tool_calls]
    yield from (indent(part, "    ") for part in parts if part)


def _image(image: Image) -> str:
    if not image.url.startswith("data:"):
        return f"(image) {image.url}"
    return f"(image) {image.url[:80].partition(',')[0]}, {len(image.url):,} characters"
