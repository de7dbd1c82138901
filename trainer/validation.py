"""After each step: validate it, decide which checkpoint is kept, and stop if a guard says so. No torch is imported."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from rolltap.core.errors import RolltapError
from rolltap.core.terminal import say
from rolltap.harness.tasks.base import Split
from rolltap.harness.tasks.splits import Splits
from rolltap.orchestrator.collector import TooFewScored, require_mostly_scored
from rolltap.orchestrator.config import Config
from rolltap.orchestrator.reward_stats import RewardStats
from rolltap.traces.types import Trace
from rolltap.trainer import guards
from rolltap.trainer.checkpoints import Checkpoints

Log = Callable[[int, Mapping[str, float]], None]


@dataclass(frozen=True)
class Validator:
    config: Config
    tasks: Splits
    checkpoints: Checkpoints
    evaluate: Callable[[Split], list[Trace]]  # with the latest step's weights
    log: Log
    gate: Callable[[], str | None] = lambda: None  # says why the probes forbid keeping the latest step

    def measure_heldout(self) -> None:
        """Evaluate on the held-out tasks, if that is due. It is for the report alone, and decides nothing."""
        state = self.checkpoints.state
        step = state.step
        every = self.config.train.heldout_every
        is_due = step == 0 or (every and step % every == 0)
        if not self.tasks["heldout"] or not is_due or step in state.heldout:
            return
        traces = self.evaluate("heldout")
        stats = state.heldout[step] = RewardStats.of(traces)
        state.heldout_episodes[step] = [trace.episode.episode_id for trace in traces]
        self.log(step, {"heldout": stats.reward})
        when = f"step {step}" if step else "before"
        say(f"held-out, {when}: {stats}")

    def review(self, fault: str | None = None) -> None:
        """Review the latest step, once: set `kept` and `stopped` in the run's state, and commit it.

        `fault` is why the next step could not be taken. It stops the run.
        """
        state = self.checkpoints.state
        step = state.step
        if state.reviewed == step and not fault:
            return
        self.measure_heldout()

        limits = self.config.guards
        metrics = self.checkpoints.metrics.rows
        is_last = step == self.config.train.steps
        looks_collapsed = bool(guards.collapsed(limits, metrics, patience=1))
        stop_reason = fault or guards.collapsed(limits, metrics)
        if not stop_reason and not is_last:
            stop_reason = guards.spent(limits, metrics, self.checkpoints.seconds)
        is_ending = is_last or bool(stop_reason)

        if not self.tasks["validation"]:
            if not looks_collapsed:  # a step's episodes vouch only for the weights that it began with
                state.kept = step if is_ending else max(step - 1, 0)
        elif is_ending or step % self.config.train.validate_every == 0:
            if step not in state.validation:
                state.validation[step] = self._validate()
            regression = guards.worsened(limits, metrics, state.validation, len(self.tasks["validation"]))
            self._keep_if_best(step, wins_a_tie=not looks_collapsed and not regression)
            stop_reason = stop_reason or regression

        if stop_reason:
            state.stopped = stop_reason
            say(f"stopping: {stop_reason}. The adapter of step {state.kept} is kept.")
        state.reviewed = step
        self.checkpoints.commit()

    def _keep_if_best(self, step: int, wins_a_tie: bool) -> None:
        """Keep this step if it beats the earlier ones and passes the gate. One that the gate refused sets no bar."""
        state = self.checkpoints.state
        if step in state.refused or 0 < step == state.kept:  # a fault or changed guards have it reviewed again
            return
        score = state.validation[step]
        earlier = [value for at, value in state.validation.items() if at < step and at not in state.refused]
        best = max(earlier, default=score)
        if score > best or (score == best and wins_a_tie):
            objection = self.gate()
            if objection:
                state.refused[step] = objection
                say(f"step {step} is not kept, since the probes have regressed. {objection}")
            else:
                state.kept = step

    def _validate(self) -> float:
        step = self.checkpoints.state.step
        try:
            return validation_score(step, self.evaluate("validation"), self.log)
        except TooFewScored as error:
            raise RolltapError(
                f"step {step} cannot be validated: {error} Once that is mended, the same command resumes from here."
            ) from error


def validation_score(step: int, traces: list[Trace], log: Log) -> float:
    """Score a step on the validation tasks. Episodes that the infrastructure lost do not count."""
    require_mostly_scored(traces)
    stats = RewardStats.of([trace for trace in traces if trace.episode.status != "error"])
    say(f"validation, step {step}: {stats}")
    log(step, {"validation": stats.grounded})
    return stats.grounded
