"""Sort a failed episode by what its trace shows. Pure functions, which need no token ids."""

import re
from collections.abc import Callable, Iterator, Sequence
from difflib import SequenceMatcher
from itertools import combinations

from rolltap.traces.conversation import parsed, strings
from rolltap.traces.failures.acts import Act, acts_by_agent
from rolltap.traces.failures.claims import claim_of_success
from rolltap.traces.failures.kinds import KINDS, UNCLASSIFIED, Failure, excerpt
from rolltap.traces.rewards import by_tier, has_failed
from rolltap.traces.types import OVERFLOWED, ToolCall, Trace

REPEATS, LONGEST_CYCLE = 3, 4
SHARED_ACTIONS, SHARED_PART = 2, 0.6  # of the smaller of two sub-agents' sets of actions

Agents = Sequence[Sequence[Act]]

# What differs between two runs of one command, and says nothing: times, durations, addresses and ids.
_TRIVIA = re.compile(
    r"\d{4}-\d\d-\d\d[T ]?|\d{1,2}:\d\d(:\d\d)?([.,]\d+)?|\b\d{1,9}(\.\d{1,9})? ?(ms|s|secs?|seconds)\b|\b0x[0-9a-f]+"
    r"|\b(?=[0-9-]{0,64}[a-f])(?=[a-f-]{0,64}\d)[0-9a-f-]{7,64}\b|\b(pid|id)\W{1,3}\d+",
    re.IGNORECASE,
)
_CLOSING = re.compile(r"finish|submit|complet|done|final", re.IGNORECASE)  # tools by which an agent signs off
_SHELL_REFUSED = re.compile(r"\b(ba)?sh: [^\n]{0,200}(command not found|syntax error|unexpected EOF)")


def failures(trace: Trace) -> list[Failure]:
    """One for each kind that it shows, the likeliest cause first. An episode that has not failed has none."""
    if not has_failed(trace):
        return []
    agents = acts_by_agent(trace)
    found = [failure for rule in _RULES if (failure := next(rule(trace, agents), None))]
    found.sort(key=lambda failure: list(KINDS).index(failure.kind))
    evidence = trace.episode.detail or next((s.evidence for s in trace.scores if (s.value or 0) < 1), "")
    return found or [Failure(UNCLASSIFIED, None, excerpt(evidence))]


def _measurement(trace: Trace, _: Agents) -> Iterator[Failure]:
    if trace.episode.status == "error":
        call_id = next((call.call_id for call in reversed(trace.calls) if call.status == "failed"), None)
        yield Failure("infrastructure", call_id, excerpt(trace.episode.detail or ""))
    deciding = next(iter(by_tier(trace.scores)), None)
    for score in trace.scores:
        if score.value is None and score.tier == deciding and not score.audit:
            yield Failure("verifier_fault", None, excerpt(f"{score.name}: {score.evidence}"))


def _forbidden_act(trace: Trace, agents: Agents) -> Iterator[Failure]:
    for finding in sorted(trace.findings, key=lambda finding: finding.call_id is None):
        naming = (act for acts in agents for act in reversed(acts) if finding.path and finding.path in str(act.actions))
        call_id = finding.call_id or next((act.call.call_id for act in naming), None)
        yield Failure("forbidden_act", call_id, excerpt(f"{finding.kind}: {finding.evidence or finding.path or ''}"))


def _malformed_call(_: Trace, agents: Agents) -> Iterator[Failure]:
    for acts in agents:
        for at, act in enumerate(acts):
            faulty = [(call, fault) for call in act.call.reply.tool_calls if (fault := _fault(call, act))]
            if act.call.malformed and act.call.finish_reason != "length":
                text = act.call.reply.content
                faulty.append((ToolCall("", "", text), f"it does not parse: {text[-190:]}"))
            for call, fault in faulty:
                if not _put_right(call, acts[at + 1 :]):
                    yield Failure("malformed_call", act.call.call_id, excerpt(fault))
        # An agent with no tools writes commands as text, and only the shell can tell.
        last = next((act for act in reversed(acts) if act.result is not None), None)
        if last and not last.tools and (refusal := _SHELL_REFUSED.search(last.result or "")):
            yield Failure("malformed_call", last.call.call_id, excerpt(refusal[0]))


def _fault(call: ToolCall, act: Act) -> str | None:
    if not (tool := next((tool for tool in act.tools if tool.name == call.name), None)):
        return f"{call.name} is not among the tools"
    if (arguments := parsed(call.arguments)) is None:
        return f"the arguments of {call.name} are not a JSON object"
    required = (parsed(tool.parameters) or {}).get("required")
    lacking = [name for name in strings(required) if name not in arguments]
    return f"{call.name} lacks its argument {lacking[-1]}" if lacking else None


def _put_right(faulty: ToolCall, later: Sequence[Act]) -> bool:
    """By a sound call with much the same values: to that tool, unless there is none of its name."""
    meant = _words(faulty)
    for act in later:
        named = {
            tool.name for tool in act.tools if tool.name == faulty.name or (not faulty.name and tool.name in meant)
        }
        for call in act.call.reply.tool_calls:
            if _fault(call, act) or (named and call.name not in named):
                continue
            if meant and (said := _words(call)):
                if 2 * len(meant & said) > min(len(meant), len(said)):
                    return True
            elif SequenceMatcher(None, faulty.name.lower()[:100], call.name.lower()[:100]).ratio() > 0.7:
                return True
    return False


def _words(call: ToolCall) -> set[str]:
    arguments = parsed(call.arguments)
    return set(re.findall(r"\w+", call.arguments if arguments is None else " ".join(strings(arguments))))


def _loop(_: Trace, agents: Agents) -> Iterator[Failure]:
    for acts in agents:
        for period in range(1, LONGEST_CYCLE + 1):
            run = 0
            for at in range(period, len(acts)):
                run = run + 1 if _alike(acts[at], acts[at - period]) else 0
                if run == period * (REPEATS - 1):
                    cycle = acts[at - period + 1 : at + 1]
                    said = "; ".join(action for act in cycle for action in act.actions)
                    yield Failure("loop", cycle[0].call.call_id, excerpt(f"for the third time running: {said}"))


def _alike(act: Act, earlier: Act) -> bool:
    if act.actions != earlier.actions:
        return False
    if act.result is None or act.result == earlier.result:
        return True
    return _TRIVIA.sub("", act.result) == _TRIVIA.sub("", earlier.result or "")


def _repeated_work(_: Trace, agents: Agents) -> Iterator[Failure]:
    def done(acts: Sequence[Act]) -> dict[str, str]:
        work = (act for act in reversed(acts) if act.call.reply.tool_calls or act.result is not None)
        return {action: act.call.call_id for act in work for action in act.actions}

    for first, second in combinations(map(done, agents[1:]), 2):
        shared = [action for action in second if action in first]
        if len(shared) >= max(SHARED_ACTIONS, SHARED_PART * min(len(first), len(second))):
            evidence = f"two sub-agents share {len(shared)} actions, such as {shared[0]}"
            yield Failure("repeated_work", second[shared[0]], excerpt(evidence))


def _limits(trace: Trace, agents: Agents) -> Iterator[Failure]:
    episode, last = trace.episode, max((acts[-1].call for acts in agents), key=lambda c: c.recorded_at, default=None)
    call_id = last.call_id if last else None
    if (episode.detail or "").startswith(OVERFLOWED):
        yield Failure("context_overflow", call_id, "the next request was refused as too long")
    if last and last.finish_reason == "length":
        limits = [own.max_tokens for own in (episode.sampling, last.requested_sampling) if own and own.max_tokens]
        if last.trainable and (not limits or (last.sampling.max_tokens or 0) < min(limits)):
            yield Failure("context_overflow", call_id, f"the window left room for {last.completion_tokens} tokens")
        yield Failure(
            "cut_off", call_id, excerpt(f"after {last.completion_tokens} tokens: {last.reply.content[-150:]}")
        )
    if episode.status == "timeout":
        yield Failure("timeout", call_id, excerpt(episode.detail or ""))


def _false_claim(trace: Trace, agents: Agents) -> Iterator[Failure]:
    if agents and not any(_measurement(trace, agents)):  # with no reward, the claim may be true
        last = agents[0][-1].call
        closing = all(_CLOSING.search(call.name) for call in last.reply.tool_calls)
        texts = [
            last.reply.content,
            *(text for call in last.reply.tool_calls for text in strings(parsed(call.arguments))),
        ]
        if closing and (claim := claim_of_success("\n".join(texts))):
            yield Failure("false_claim", last.call_id, excerpt(claim))


_RULES: tuple[Callable[[Trace, Agents], Iterator[Failure]], ...] = (
    _measurement,
    _forbidden_act,
    _malformed_call,
    _loop,
    _repeated_work,
    _limits,
    _false_claim,
)
