"""Which recorded episodes may be trained on. Each check raises `Unusable`. Pure functions."""

from rolltap.gateway.tokens.codec import Codec
from rolltap.harness.tasks.identity import ReservedTasks
from rolltap.traces.phases import Phase
from rolltap.traces.samples import task_calls
from rolltap.traces.types import Trace
from rolltap.trainer.data.sft import Unusable, has_own_ids


def require_own_work(trace: Trace, reserved: ReservedTasks) -> None:
    """Check that the policy did this by itself, on a task that is not kept for evaluation."""
    if reserved.holds(trace) or Phase.of(trace.episode).is_evaluation:
        raise Unusable("are of validation or held-out tasks")
    if trace.episode.origin != "policy":
        raise Unusable("were scripted or prompted")


def require_own_distribution(trace: Trace, codec: Codec, temperature: float) -> None:
    """Check that the recorded log-probabilities are of the distribution that the trainer scores."""
    if not has_own_ids(trace, codec):
        raise Unusable("have no ids of this model's, which only stored.method=finetune can do without")
    calls = task_calls(trace)
    others = {call.sampling.temperature for call in calls} - {temperature}
    if others:
        raise Unusable(f"were sampled at temperature {others.pop()}, which is not rollout.temperature")
    if any(call.sampling.top_p not in (None, 1) or (call.response_schema and not call.grammar) for call in calls):
        raise Unusable("were held to a top_p or a schema, unlike the distribution that the trainer scores")
    adjusted = [name for call in calls for name in call.sampling.adjustments]
    if adjusted:
        raise Unusable(f"were sampled with {adjusted[0]}, unlike the distribution that the trainer scores")
