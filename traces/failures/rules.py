"""Sort a failed episode by what its trace shows. Pure functions, which need no token ids.

A result reaches the trace only with the agent's next request, so the rules never see the result of the last action.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from difflib import SequenceMatcher
from itertools import combinations, islice

from rolltap.traces.conversation import parsed, strings
from rolltap.traces.failures.acts import Act, acts_by_agent
from rolltap.traces.failures.kinds import KINDS, UNCLASSIFIED, Failure, excerpt
from rolltap.traces.failures.symptoms import Symptoms, failing_evidence, symptoms
from rolltap.traces.rewards import deciding_tier, has_failed
from rolltap.traces.types import OVERFLOWED, ToolCall, Trace

REPEATS = 3  # a cycle of acts is a loop once it has run this many times in a row
LONGEST_CYCLE = 4
SHARED_ACTIONS = 2  # two sub-agents repeat work if they share this many actions,
SHARED_PART = 0.6  # and this part of the smaller set of actions

Agents = Sequence[Sequence[Act]]

# What differs between two runs of one command, and says nothing: times, durations, addresses and ids.
_TRIVIA = re.compile(
    r"\d{4}-\d\d-\d\d[T ]?|\d{1,2}:\d\d(:\d\d)?([.,]\d+)?|\b\d{1,9}(\.\d{1,9})? ?(ms|s|secs?|seconds)\b|\b0x[0-9a-f]+"
    r"|\b(?=[0-9-]{0,64}[a-f])(?=[a-f-]{0,64}\d)[0-9a-f-]{7,64}\b|\b(pid|id)\W{1,3}\d+",
    re.IGNORECASE,
)
_SHELL_REFUSED = re.compile(r"\b(ba)?sh: [^\n]{0,200}(command not found|syntax error|unexpected EOF)")


def failures(trace: Trace) -> list[Failure]:
    """List one failure of each kind that an episode shows, likeliest cause first. Empty if it has not failed."""
    if not has_failed(trace):
        return []
    return _failures(trace, acts_by_agent(trace))


def diagnose(trace: Trace) -> tuple[Failure, Symptoms]:
    """Give a failed episode's likeliest cause, and the symptoms by which it is grouped with others."""
    agents = acts_by_agent(trace)
    failure = _failures(trace, agents)[0]
    return failure, symptoms(trace, failure, acts=agents[0] if agents else [])


def _failures(trace: Trace, agents: Agents) -> list[Failure]:
    found: list[Failure] = []
    for rule in _RULES:
        found += islice(rule(trace, agents), 1)
    if found:
        return sorted(found, key=lambda failure: list(KINDS).index(failure.kind))
    return [Failure(UNCLASSIFIED, evidence=excerpt(failing_evidence(trace)))]


def _measurement(trace: Trace, _: Agents) -> Iterator[Failure]:
    if trace.episode.status == "error":
        call_id = next((call.call_id for call in reversed(trace.calls) if call.status == "failed"), None)
        yield Failure("infrastructure", call_id, excerpt(trace.episode.detail or ""))
    deciding = deciding_tier(trace.scores)
    for score in trace.scores:
        if score.value is None and score.tier == deciding and not score.audit:
            yield Failure("verifier_fault", None, excerpt(f"{score.name}: {score.evidence}"))


def _forbidden_act(trace: Trace, agents: Agents) -> Iterator[Failure]:
    for finding in sorted(trace.findings, key=lambda finding: finding.call_id is None):
        call_id = finding.call_id or None
        if not call_id and finding.path:  # blame the last act that names the path
            naming = (act for acts in agents for act in reversed(acts) if finding.path in str(act.actions))
            call_id = next((act.call.call_id for act in naming), None)
        evidence = finding.evidence or finding.path or ""
        yield Failure("forbidden_act", call_id, excerpt(f"{finding.kind}: {evidence}"))


def _malformed_call(_: Trace, agents: Agents) -> Iterator[Failure]:
    for acts in agents:
        for at, act in enumerate(acts):
            faults = [(call, _fault(call, act)) for call in act.call.reply.tool_calls]
            if act.call.malformed and act.call.finish_reason != "length":
                text = act.call.reply.content
                unparsed = ToolCall(id="", name="", arguments=text)
                faults.append((unparsed, f"it does not parse: {text[-190:]}"))
            for call, fault in faults:
                if fault and not _put_right(call, acts[at + 1 :]):
                    yield Failure("malformed_call", act.call.call_id, excerpt(fault))
        # An agent with no tools writes commands as text, and only the shell can tell.
        last = next((act for act in reversed(acts) if act.result is not None), None)
        if last and not last.tools:
            shell_error = _SHELL_REFUSED.search(last.result or "")
            if shell_error:
                yield Failure("malformed_call", last.call.call_id, excerpt(shell_error[0]))


def _fault(call: ToolCall, act: Act) -> str | None:
    """Say why a tool call could not run, if that is so."""
    tool = next((tool for tool in act.tools if tool.name == call.name), None)
    if not tool:
        return f"{call.name} is not among the tools"
    arguments = parsed(call.arguments)
    if arguments is None:
        return f"the arguments of {call.name} are not a JSON object"
    schema = parsed(tool.parameters) or {}
    missing = [name for name in strings(schema.get("required")) if name not in arguments]
    return f"{call.name} lacks its argument {missing[-1]}" if missing else None


def _put_right(faulty: ToolCall, later: Sequence[Act]) -> bool:
    """Tell whether a later, valid call has much the same arguments. It must be to the same tool, if that exists."""
    meant = _words(faulty)
    for act in later:
        named = {
            tool.name for tool in act.tools if tool.name == faulty.name or (not faulty.name and tool.name in meant)
        }
        for call in act.call.reply.tool_calls:
            if _fault(call, act) or (named and call.name not in named):
                continue
            said = _words(call)
            if meant and said:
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
    episode = trace.episode
    last = max((acts[-1].call for acts in agents), key=lambda call: call.recorded_at, default=None)
    call_id = last.call_id if last else None
    detail = episode.detail or ""
    if detail.startswith(OVERFLOWED):
        yield Failure("context_overflow", call_id, "the next request was refused as too long")
    if last and last.finish_reason == "length":
        requested = (episode.sampling, last.requested_sampling)
        limits = [sampling.max_tokens for sampling in requested if sampling and sampling.max_tokens]
        window_was_the_limit = not limits or (last.sampling.max_tokens or 0) < min(limits)
        if last.trainable and window_was_the_limit:
            yield Failure("context_overflow", call_id, f"the window left room for {last.completion_tokens} tokens")
        ending = last.reply.content[-150:]
        yield Failure("cut_off", call_id, excerpt(f"after {last.completion_tokens} tokens: {ending}"))
    if episode.status == "timeout":
        yield Failure("timeout", call_id, excerpt(detail))


_RULES: tuple[Callable[[Trace, Agents], Iterator[Failure]], ...] = (
    _measurement,
    _forbidden_act,
    _malformed_call,
    _loop,
    _repeated_work,
    _limits,
)
