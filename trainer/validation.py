"""After each step: measure it, decide which checkpoint is kept, and stop if a guard says so. No torch is imported."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from rolltap.core.errors import RolltapError
from rolltap.core.terminal import say
from rolltap.harness.tasks.base import Split
from rolltap.harness.tasks.load import Splits
from rolltap.orchestrator.collector import TooFewScored, require_mostly_scored
from rolltap.orchestrator.config import Config
from rolltap.orchestrator.reward_stats import RewardStats
from rolltap.traces.types import Trace
from rolltap.trainer import guards
from rolltap.trainer.checkpoints import Checkpoints


@dataclass(frozen=True)
class Validator:
    config: Config
    tasks: Splits
    checkpoints: Checkpoints
    evaluate: Callable[[Split], list[Trace]]  # with the latest step's weights
    record: Callable[[int, Mapping[str, float]], None]
    refusal: Callable[[], str | None] = lambda: None  # why the probes forbid keeping the latest step

    def measure_heldout(self) -> None:
        """For the report alone: held-out tasks decide nothing."""
        state, every = self.checkpoints.state, self.config.train.heldout_every
        step = state.step
        if self.tasks["heldout"] and step not in state.heldout and (not step or (every and step % every == 0)):
            state.heldout[step] = RewardStats.of(traces := self.evaluate("heldout"))
            state.heldout_episodes[step] = [trace.episode.episode_id for trace in traces]
            self.record(step, {"heldout": state.heldout[step].reward})
            say(f"held-out, {f'step {step}' if step else 'before'}: {state.heldout[step]}")

    def review(self, fault: str | None = None) -> None:
        """`fault` is why the next step could not be taken."""
        state, train, limits, metrics = (
            self.checkpoints.state,
            self.config.train,
            self.config.guards,
            self.checkpoints.metrics.rows,
        )
        if state.reviewed == (step := state.step) and not fault:
            return
        self.measure_heldout()
        alarmed, last = bool(guards.collapsed(limits, metrics, patience=1)), step == train.steps
        reason = fault or guards.collapsed(limits, metrics)
        reason = reason or (None if last else guards.spent(limits, metrics, self.checkpoints.seconds))
        if not (tasks := len(self.tasks["validation"])):
            if not alarmed:  # a step's episodes vouch only for the weights that it began with
                state.kept = step if reason or last else max(step - 1, 0)
        elif reason or last or step % train.validate_every == 0:
            now = state.validation[step] = state.validation[step] if step in state.validation else self._validate()
            worse = guards.worsened(limits, metrics, state.validation, tasks)
            best = max((v for at, v in state.validation.items() if at < step and at not in state.refused), default=now)
            if now > best or (now == best and not (alarmed or worse)):
                self._keep(step)
            reason = reason or worse
        if reason:
            state.stopped = reason
            say(f"stopping: {reason}. The adapter of step {state.kept} is kept.")
        state.reviewed = step
        self.checkpoints.commit()

    def _keep(self, step: int) -> None:
        if why := self.refusal():
            self.checkpoints.state.refused[step] = why
            say(f"step {step} is not kept, since the probes have regressed. {why}")
        else:
            self.checkpoints.state.kept = step

    def _validate(self) -> float:
        """Measure the latest step. Episodes that the infrastructure lost say nothing of it."""
        step = self.checkpoints.state.step
        try:
            traces = self.evaluate("validation")
            require_mostly_scored(traces)
        except TooFewScored as error:
            raise RolltapError(
                f"step {step} cannot be validated: {error} Once that is mended, the same command resumes from here."
            ) from error
        measure = RewardStats.of([trace for trace in traces if trace.episode.status != "error"])
        say(f"validation, step {step}: {measure}")
        self.record(step, {"validation": measure.grounded})
        return measure.grounded
