"""What an assessment must satisfy, beyond its types, before it is stored."""

from collections.abc import Iterator
from datetime import UTC

from rolltap.gateway.episodes.history import History
from rolltap.gateway.types import RequestError
from rolltap.traces.types import CALL_HEADER, MAX_SCORE, Assessment, Call

_LARGEST = 2**63 - 1  # JSON takes any integer, and Parquet does not


def require_storable(assessment: Assessment, history: History) -> None:
    if not all(abs(score.value or 0) <= MAX_SCORE for score in assessment.scores):
        raise RequestError("invalid", f"a score's value must lie within ±{MAX_SCORE:g}", "scores")
    for score in assessment.scores:
        scored = history.calls.get(score.turn_id or "")
        if score.turn_id is not None and not (scored and scored.purpose == "task"):
            reason = f"turn_id: this episode has no turn {score.turn_id[:60]!r}. A reply has its id in {CALL_HEADER}."
            raise RequestError("invalid", reason, "turn_id")
    for index, confession in enumerate(assessment.confessions):
        if confession.call_id not in history.graders:
            raise RequestError("invalid", f"confessions[{index}] names no confession of this episode", "confessions")
    taken = {call.call_id for call in history.all_calls()} | history.graders
    for index, call in enumerate(assessment.calls):
        if not call.call_id or call.call_id in taken:  # a later row would replace the call of that id
            raise RequestError("invalid", f"calls[{index}] needs a call_id that is new in this episode", "calls")
        taken.add(call.call_id)
        if need := next(_missing_requirements(call), None):
            raise RequestError("invalid", f"calls[{index}] needs {need}", "calls")


def _missing_requirements(call: Call) -> Iterator[str]:
    """Yield each requirement that a judge's call does not meet, worded to follow "needs"."""
    if call.purpose != "judge" or call.trainable or call.new_chain != "first" or call.tools is None:
        yield '"purpose": "judge", "trainable": false, "new_chain": "first" and a list of tools'
    if call.parent_id is not None or call.shared_tokens or call.shared_messages or call.history_hash:
        yield "to stand alone: no parent, nothing shared and no history_hash"
    if call.route is not None:
        yield "to name no route"
    if call.memory:
        yield "to have used no memory"
    if call.prompt_ids or call.sampled_ids or call.logprobs:
        yield "to have no token ids or log-probabilities"
    samplings = call.sampling, call.requested_sampling
    counts = [call.prompt_tokens, call.completion_tokens, call.weight_version]
    counts += [sampling.max_tokens or 0 for sampling in samplings]
    counts += [image.at for message in (*call.messages, *call.added, call.reply) for image in message.images]
    counts += [abs(sampling.seed or 0) for sampling in samplings]
    if not all(0 <= count <= _LARGEST for count in counts):
        yield "counts that are not negative, and numbers that fit 64 bits"
    if call.started_at.tzinfo != UTC or call.started_at.year < 1970:
        yield "a started_at in UTC, from 1970 on"
