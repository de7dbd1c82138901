"""What a failed episode shows that other failures may share. Pure functions."""

import re
from collections.abc import Sequence

from msgspec import Struct

from rolltap.traces.conversation import answered, parsed
from rolltap.traces.failures.acts import Act
from rolltap.traces.failures.errors import error_line, reported_error
from rolltap.traces.failures.kinds import UNCLASSIFIED, Failure, excerpt
from rolltap.traces.rewards import PASS_MARK, deciding_tier, of_episode
from rolltap.traces.types import Score, Trace

TEXT_CHARACTERS = 300

_KINDS_WITH_A_MESSAGE = ("infrastructure", "verifier_fault", "malformed_call")  # the others' evidence is the reply
_FIRST_WORD = re.compile(r"\s*(?:```\w*\s+)?([a-z][\w.-]{0,30})(?:\s|$)")


class Symptoms(Struct, frozen=True, order=True, omit_defaults=True):
    """Each is empty if the episode does not show it."""

    kind: str
    error: str = ""  # the last tool error that the agent never got past
    evidence: str = ""  # of the verifier that failed it
    flags: tuple[tuple[str, int], ...] = ()  # its metrics that are 0 or 1, by name
    omission: str = ""  # what it did not do at all
    action: str = ""  # what it did last


def symptoms(trace: Trace, failure: Failure, acts: Sequence[Act]) -> Symptoms:
    """Describe a failed episode, given its first failure and its main agent's acts."""
    if failure.kind in _KINDS_WITH_A_MESSAGE:
        return Symptoms(failure.kind, evidence=failure.evidence)
    if failure.kind == "forbidden_act":
        finding_kind = failure.evidence.partition(":")[0]
        return Symptoms(failure.kind, evidence=finding_kind, action=_last_action(acts))
    if failure.kind != UNCLASSIFIED:
        return Symptoms(failure.kind, error=_standing_error(acts), action=_last_action(acts))
    return Symptoms(
        failure.kind,
        error=_standing_error(acts),
        evidence=failing_evidence(trace),
        flags=_flags(trace),
        omission=_omission(acts),
        action=_last_action(acts),
    )


def failing_evidence(trace: Trace) -> str:
    """Quote why the agent crashed, or else the evidence of the lowest score that counts, or the error in either."""
    episode = trace.episode
    lowest_first = sorted(_counting(trace.scores), key=lambda score: score.value or 0)
    texts = [score.evidence for score in lowest_first if (score.value or 0) < 1]
    texts.insert(len(texts) if episode.status == "done" else 0, episode.detail or "")
    text = next(filter(None, texts), "").strip()
    return excerpt(error_line(text) or text, TEXT_CHARACTERS)


def _counting(scores: Sequence[Score]) -> list[Score]:
    """Pick the scores that decide true success: the audits, or else the highest tier."""
    audits = [score for score in scores if score.audit]
    deciding = deciding_tier(scores)
    in_tier = [score for score in scores if score.tier == deciding]
    return audits or of_episode(in_tier) or in_tier


def _flags(trace: Trace) -> tuple[tuple[str, int], ...]:
    """List the metrics that are 0 or 1. Where several scores count, each that failed is a 0 too."""
    metrics = (metric for score in trace.scores for metric in score.metrics or ())
    flags = {(metric.name, int(metric.value)) for metric in metrics if metric.value in (0, 1)}
    counting = _counting(trace.scores)
    if len(counting) > 1:
        flags |= {(score.name, 0) for score in counting if (score.value or 0) < PASS_MARK}
    return tuple(sorted(flags))


def _standing_error(acts: Sequence[Act]) -> str:
    """Find the latest error that is also the last result of its tool."""
    seen: set[str] = set()
    for act in reversed(acts):
        tool_calls = answered(act.call.reply, act.results)
        for tool_call, result in reversed(list(zip(tool_calls, act.results, strict=True))):
            tool = tool_call.name if tool_call else ""  # an agent with no tools gets its results as the user's words
            if tool in seen:
                continue
            seen.add(tool)
            is_output = bool(tool) or not act.tools
            error = reported_error(result.content) if is_output else None
            if error:
                return excerpt(f"{tool}: {error}" if tool else error, TEXT_CHARACTERS)
    return ""


def _omission(acts: Sequence[Act]) -> str:
    if not acts:
        return "it never got a reply from the model"
    reply = acts[-1].call.reply
    if not reply.tool_calls and not reply.content.strip():
        return "its last reply is empty"
    if any(act.tools for act in acts) and not any(act.call.reply.tool_calls for act in acts):
        return "it called none of its tools"
    return ""


def _last_action(acts: Sequence[Act]) -> str:
    """Name the last tool that was called, and the program if it ran a command. With no tools, go by the reply."""
    tool_calls = [tool_call for act in acts for tool_call in act.call.reply.tool_calls]
    if tool_calls:
        arguments = parsed(tool_calls[-1].arguments) or {}
        program = _FIRST_WORD.match(str(arguments.get("command") or arguments.get("cmd") or ""))
        name = excerpt(tool_calls[-1].name, 60)
        return f"last tool call is {name} {program[1]}" if program else f"last tool call is {name}"
    program = _FIRST_WORD.match(acts[-1].call.reply.content) if acts else None
    return f"last reply starts with {program[1]}" if program else ""
