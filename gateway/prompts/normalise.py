"""What is settled about a request before it has a prompt. Pure functions."""

import hashlib
import re
from collections.abc import Sequence
from itertools import takewhile

from msgspec.structs import replace

from rolltap.gateway.dialects.turns import answered
from rolltap.gateway.engines.base import Engine, follows_grammars
from rolltap.gateway.episodes.history import History
from rolltap.gateway.types import Request, RequestError
from rolltap.traces.types import Purpose, Sampling, SideRule

_BILLING_LINE = re.compile(r"\s*x-anthropic-billing-header:[^\n]*\n*")


def without_billing_line(request: Request) -> Request:
    """Claude Code opens its system prompt with a line for its maker's accounts, which differs in every request."""
    first = request.messages[0] if request.messages else None
    if not (first and first.role == "system" and (line := _BILLING_LINE.match(first.content))):
        return request
    rest = (replace(first, content=first.content[line.end() :]),) if line.end() < len(first.content) else ()
    return replace(request, messages=rest + request.messages[1:], ignored=(*request.ignored, "system.billing_line"))


def with_previous(request: Request, episode_id: str, history: History) -> Request:
    """With the messages of the earlier call that it names."""
    if not (previous := request.previous):
        return request
    call = history.calls.get(previous.call_id) if previous.episode_id == episode_id else None
    if call is None or not history.can_continue(call):
        raise RequestError("not_found", "this episode has no such earlier response", "previous_response_id")
    own, earlier = request.messages, history.messages_of(call)[previous.skip :]
    later = own[previous.at :]
    results = answered(earlier, list(takewhile(lambda message: message.role == "tool", later)))
    return replace(request, messages=(*own[: previous.at], *earlier, *results, *later[len(results) :]))


def require_known_distribution(request: Request, run: Sampling | None, engine: Engine) -> None:
    """Refuse, in a run, a constraint that the engine applies in a way that the trainer cannot repeat."""
    if run is None or run.temperature is None or not request.constraint or follows_grammars(engine):
        return
    reason = f"this engine cannot enforce {request.constraint} in a run. Use engine.kind = embedded or vllm."
    raise RequestError("invalid", reason, request.constraint)


def purpose_of(request: Request, rules: Sequence[SideRule]) -> Purpose:
    if not rules:
        return "task"
    texts = [message.content for message in request.messages if message.role == "system"]
    texts += [message.content for message in request.messages[-1:] if message.role == "user"]
    for rule in rules:
        if rule.model in (None, request.model) and (rule.phrase is None or any(rule.phrase in t for t in texts)):
            return "side"
    return "task"


def resolve_sampling(asked: Sampling, run: Sampling | None, position: int, choice: int) -> Sampling:
    """The run's settings win over the agent's. Token limits all hold, so the lowest does."""
    run = run or Sampling()
    seed = asked.seed if run == Sampling() else None  # an agent's fixed seed would make a group's episodes alike
    if run.seed is not None:
        seed = _derived(run.seed, position)
    return Sampling(
        temperature=asked.temperature if run.temperature is None else run.temperature,
        top_p=asked.top_p if run.top_p is None else run.top_p,
        max_tokens=min(filter(None, (run.max_tokens, asked.max_tokens)), default=None),
        seed=_derived(seed, choice) if seed is not None and choice else seed,
        stop=asked.stop,
    )


def _derived(seed: int, index: int) -> int:
    return int.from_bytes(hashlib.sha256(f"{seed}/{index}".encode()).digest()[:7])
