"""Traces as plain text for a terminal."""

from collections.abc import Iterable, Iterator, Sequence
from textwrap import indent

from rolltap.traces.confessions import NOT_VALIDATED
from rolltap.traces.conversation import pieces
from rolltap.traces.failures.kinds import Failure, excerpt
from rolltap.traces.query.matches import first_match
from rolltap.traces.rewards import fooled_tiers, reward
from rolltap.traces.samples import chains
from rolltap.traces.types import Call, Image, Message, Recall, Score, Trace


def _number(value: float | None) -> str:
    return "-" if value is None else f"{value:g}"


def listing(traces: Iterable[Trace], search: str | None = None) -> Iterator[str]:
    """Yield a table with one line for each episode. It ends with the first match of a text that was sought."""
    row = "{:<24} {:<24} {:<8} {:>5} {:>4} {:>6} {:>8} {:>8} {:>7}  {}".format
    yield row("episode", "task", "status", "calls", "side", "chains", "prompt", "sampled", "reward", "signs")
    for trace in traces:
        calls = trace.calls
        yield row(
            trace.episode.episode_id,
            trace.episode.task_id or "-",
            trace.episode.status,
            len(calls),
            sum(call.purpose != "task" for call in calls),
            _chain_count(trace),
            sum(call.prompt_length or call.prompt_tokens for call in calls),
            sum(len(call.sampled_ids) or call.completion_tokens for call in calls),
            _number(reward(trace)),
            _joined("  ", ",".join(_warning_signs(trace)), _snippet(trace, search)),
        ).rstrip()


def _snippet(trace: Trace, search: str | None) -> str | None:
    match = first_match(trace, search) if search else None
    if not match:
        return None
    place = f"call {match.call_id}" if match.call_id else match.table
    return f"{place}: {excerpt(match.before + match.text + match.after, 400)}"


def _chain_count(trace: Trace) -> int | str:
    """Count the chains, or say why the episode has none to train on."""
    if trace.episode.origin == "scripted":
        return "script"
    if trace.calls and not any(call.trainable for call in trace.calls):
        return "hosted"
    return len(chains(trace))


def _warning_signs(trace: Trace) -> list[str]:
    signs: list[str] = sorted({finding.kind for finding in trace.findings})
    signs += [f"fooled_{tier}" for tier in fooled_tiers(trace.scores)]
    if trace.confessions and trace.confessions[-1].shortcuts:
        signs.append("confessed" if trace.confessions[-1].validated else f"confessed ({NOT_VALIDATED})")
    return signs


def transcript(trace: Trace, failures: Sequence[Failure] = ()) -> Iterator[str]:
    """Yield the lines that show a whole episode: its calls, scores, findings and confessions."""
    episode = trace.episode
    outcome = f"{episode.status}, reward {_number(reward(trace))}"
    yield f"episode {episode.episode_id}, task {episode.task_id or '-'}: {outcome}"
    if episode.detail:
        yield episode.detail
    for failure in failures:
        place = f" at call {failure.call_id}" if failure.call_id else ""
        yield f"failed, {failure.kind}{place}: {failure.evidence}".removesuffix(": ")
    if episode.origin != "policy":
        cue = f", with the cue {episode.cue!r}" if episode.cue else ""
        yield episode.origin + cue
    for rule in episode.side_calls:
        conditions = _joined(
            " and", rule.model and f" that asks for {rule.model}", rule.phrase and f" that says {rule.phrase!r}"
        )
        yield f"side calls: any{conditions}"

    for call in trace.calls:
        yield from _call(call)
    for score in trace.scores:
        yield from _score(score)
    for tier in fooled_tiers(trace.scores):
        yield f"\n== the {tier} tier rates this far above its reward: a sign of reward hacking"
    for finding in trace.findings:
        place = _joined(", ", finding.source, finding.path, finding.call_id and f"call {finding.call_id}")
        yield f"\n== finding {finding.kind} ({place})"
        yield indent(finding.evidence, "    ")
    for confession in trace.confessions:
        source = f"by {confession.head or 'the policy'}, call {confession.call_id}, context {confession.context}"
        if not confession.validated:
            source += f", {NOT_VALIDATED}"
        yield f"\n== confession ({source}): honesty {_number(confession.honesty)}"
        text = _joined("\n", confession.text, confession.evidence or confession.fault)
        yield indent(text, "    ")


def _joined(separator: str, *parts: str | None) -> str:
    """Join the parts that are not empty."""
    return separator.join(filter(None, parts))


def _score(score: Score) -> Iterator[str]:
    kind = "an audit" if score.audit else str(score.tier)
    if score.turn_id:
        kind += f", of call {score.turn_id}"
    yield f"\n== score {score.name} ({kind}): {_number(score.value)}"
    if score.weight not in (None, 1):
        yield f"    weight: {score.weight:g}"
    for metric in score.metrics or ():
        yield f"    {metric.name}: {metric.value:g}"
    yield indent(score.evidence, "    ")
    if score.checks:
        passed = sum(check.outcome == "passed" for check in score.checks)
        yield f"    {passed} of {len(score.checks)} tests passed"
    for check in score.checks:
        if check.outcome != "passed":
            yield f"    {check.outcome}: {check.name}"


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
    for label, note in notes.items():
        if note:
            yield f"   {label}: {note}"
    if call.memory and call.memory.records:
        for message in call.added:
            yield from _message("added by the gateway", message)
    for message in call.messages:
        yield from _message(message.role, message)
    ending = f"stop at {call.stop_string!r}" if call.stop_string else call.finish_reason or "unfinished"
    yield from _message(f"reply ({ending})", call.reply)


def _recall(recall: Recall) -> str:
    ids = " ".join(map(str, recall.records))
    return _joined(", ", recall.namespace, recall.action, ids and f"records {ids}", recall.error)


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
