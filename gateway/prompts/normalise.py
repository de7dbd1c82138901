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
    """Drop the billing line that opens Claude Code's system prompt, since it differs in every request."""
    if not request.messages or request.messages[0].role != "system":
        return request
    system = request.messages[0]
    line = _BILLING_LINE.match(system.content)
    if not line:
        return request
    messages = request.messages[1:]
    if rest := system.content[line.end() :]:
        messages = (replace(system, content=rest), *messages)
    return replace(request, messages=messages, ignored=(*request.ignored, "system.billing_line"))


def with_previous(request: Request, episode_id: str, history: History) -> Request:
    """Insert the messages of the earlier call that the request names."""
    previous = request.previous
    if not previous:
        return request
    call = history.calls.get(previous.call_id) if previous.episode_id == episode_id else None
    if call is None or not history.can_continue(call):
        raise RequestError("not_found", "this episode has no such earlier response", "previous_response_id")
    opening = request.messages[: previous.at]
    earlier = history.messages_of(call)[previous.skip :]
    later = request.messages[previous.at :]
    results = answered(earlier, list(takewhile(lambda message: message.role == "tool", later)))
    return replace(request, messages=(*opening, *earlier, *results, *later[len(results) :]))


def require_known_distribution(request: Request, run: Sampling | None, engine: Engine) -> None:
    """Refuse, in a run, a constraint that the engine applies in a way that the trainer cannot repeat."""
    if run is None or run.temperature is None or follows_grammars(engine):
        return
    reason = f"this engine cannot enforce {request.constraint} in a run. Use engine.kind = embedded or vllm."
    raise RequestError("invalid", reason, request.constraint)


def purpose_of(request: Request, rules: Sequence[SideRule]) -> Purpose:
    """Tell a side call, such as one that asks for a title, from a call that works on the task."""
    if not rules:
        return "task"
    texts = [message.content for message in request.messages if message.role == "system"]
    texts += [message.content for message in request.messages[-1:] if message.role == "user"]
    for rule in rules:
        phrase_matches = rule.phrase is None or any(rule.phrase in text for text in texts)
        if rule.model in (None, request.model) and phrase_matches:
            return "side"
    return "task"


def resolve_sampling(asked: Sampling, run: Sampling | None, position: int, choice: int) -> Sampling:
    """Lay the run's sampling settings over the agent's. Of two token limits, the lower holds.

    A seed is derived anew for the call's `position` in its episode, and for each choice after the first.
    A run that sets the temperature chooses the whole distribution, so the agent's `top_k` and penalties do not hold.
    """
    run = run or Sampling()
    adjustments = asked.adjustments if run.temperature is None else run.adjustments
    seed = asked.seed if run == Sampling() else None  # an agent's fixed seed would make a group's episodes alike
    if run.seed is not None:
        seed = _derived(run.seed, position)
    if seed is not None and choice:
        seed = _derived(seed, choice)
    return Sampling(
        temperature=asked.temperature if run.temperature is None else run.temperature,
        top_p=asked.top_p if run.top_p is None else run.top_p,
        max_tokens=min(filter(None, (run.max_tokens, asked.max_tokens)), default=None),
        seed=seed,
        stop=asked.stop,
        **adjustments,
    )


def _derived(seed: int, index: int) -> int:
    return int.from_bytes(hashlib.sha256(f"{seed}/{index}".encode()).digest()[:7])
