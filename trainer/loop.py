"""The training loop. `rolltap train` and `rolltap learn` differ in where its episodes come from, and in the review.

The loop knows three interfaces: a `RolloutSource`, an `Algorithm` and a `Backend`. It computes on the caller's thread,
where Ctrl-C can reach it, while episodes run in the background.
"""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from rolltap.core.errors import RolltapError
from rolltap.core.terminal import say
from rolltap.orchestrator.config import Config
from rolltap.orchestrator.reward_stats import RewardStats
from rolltap.traces.rewards import reward
from rolltap.traces.samples import task_calls
from rolltap.traces.types import Trace
from rolltap.trainer import early_warning, guards
from rolltap.trainer.advantages import Batch, TrainingSample, sample_records
from rolltap.trainer.algorithms import Algorithm
from rolltap.trainer.backends.base import Update
from rolltap.trainer.checkpoints import Checkpoints
from rolltap.trainer.data.live import RolloutSource
from rolltap.trainer.policy import MAX_GAP, Policy
from rolltap.trainer.report import step_status

Traces = Sequence[Trace]


@dataclass
class Loop:
    config: Config
    checkpoints: Checkpoints
    policy: Policy
    rollouts: RolloutSource
    algorithm: Algorithm
    review: Callable[[str | None], None]
    """Decides what becomes of the latest step, and may set `stopped` in the run's state. A fault must stop it."""

    # The stages that only some runs have.
    confessions: Callable[[Traces, int], Batch] | None = None  # samples that share the step's update
    drill: Callable[[Traces], list[TrainingSample]] | None = None  # further updates, as a part of the last step
    watch: Callable[[Traces], dict[str, bool]] | None = None  # whether some of the episodes confess, by id
    staleness: Callable[[int, int], int] = lambda step, version: step - 1 - version

    _warned: set[str] = field(default_factory=set, init=False)

    def run(self, show: Callable[[str], None]) -> None:
        """Take the remaining steps, until one is reviewed as the last. `show` gets each one's main numbers."""
        rollouts, algorithm, policy = self.rollouts, self.algorithm, self.policy
        state = self.checkpoints.state
        steps = self.config.train.steps
        for step in range(state.step + 1, steps + 1):
            started = time.monotonic()
            traces = rollouts.take(step)
            batch = algorithm.batch(traces)
            rollouts.done(step, traces, batch)
            if self.confessions:
                batch = batch.joined(self.confessions(traces, step))
            sampled = time.monotonic()

            self._require_taken(batch)
            update = policy.backend.step(batch, algorithm.loss)
            if not math.isfinite(update.gradient_norm):
                self.review(f"the gradient of step {step} is not finite")
                break

            timings = {"rollout_seconds": sampled - started, "seconds": time.monotonic() - started}
            samples = sample_records((batch.with_ties_trained() if algorithm.loss.kl else batch).trained)
            if self.drill and step == steps:
                samples += sample_records(self.drill(traces), drill=True)
            policy.save(step)
            show(self._commit(step, traces, batch, samples, update, timings))
            policy.publish(step)

            self.review(self._misconduct(step))
            self._prune(step)
            if state.stopped:
                break

    def _require_taken(self, batch: Batch) -> None:
        """A user's own backend may know only a sample's `advantage`, and would drop the rest in silence."""
        name = self.config.train.backend
        takes_them = ":" not in name or getattr(self.policy.backend, "takes_token_advantages", False)
        if not takes_them and any(row.token_advantages for row in batch.trained):
            raise RolltapError(
                f"train.backend: a teacher and turns' rewards need {name} to add each sample's `token_advantages`. "
                "Once it does, give it the attribute `takes_token_advantages = True`."
            )

    def _commit(
        self,
        step: int,
        traces: Traces,
        batch: Batch,
        samples: Sequence[object],
        update: Update,
        timings: dict[str, float],
    ) -> str:
        """Commit a saved step and log its metrics. Returns the few that are shown beside the progress bar."""
        stats = RewardStats.of(traces) if any(reward(trace) is not None for trace in traces) else None
        calls = [] if self.config.stored else [call for trace in traces for call in task_calls(trace)]
        confessions = self.watch(traces) if self.watch else {}
        confessed = [episode_id for episode_id, admits in confessions.items() if admits]
        row: dict[str, Any] = {
            "step": step,
            **_reward_metrics(stats, episodes=len(traces)),
            "confessed": len(confessed) / len(confessions) if confessions else None,
            **early_warning.conduct_metrics(traces, confessed),
            "groups": batch.groups,
            "tied_groups": batch.tied_groups,
            "diversity": guards.diversity(traces) if calls else None,
            "staleness": max((self.staleness(step, call.weight_version) for call in calls), default=None),
            "sampled_tokens": sum(call.completion_tokens for call in calls),
            **batch.metrics,
            **asdict(update),
            **timings,
        }
        self.checkpoints.add_step(row, [trace.episode.episode_id for trace in traces], samples)

        scalars = {key: value for key, value in row.items() if isinstance(value, int | float)}
        for kind in ("metrics", "sets"):
            scalars |= {f"{kind}/{name}": value for name, value in row[kind].items()}
        self.policy.record(step, scalars)

        warnings = stats.warnings if stats else ""
        if warnings:
            self._warn_once("hacking", f"step {step} has {stats}. metrics.jsonl has these counts for every step.")
        if step == self.config.guards.patience and not (self.config.stored or self.config.teacher):
            unsuited = guards.unsuited_tasks(self.checkpoints.metrics.rows)
            if unsuited:
                reassurance = "This alone does not stop the run: a few groups that differ can start it learning"
                self._warn_once("ties", f"so far, {unsuited}. {reassurance}.")
        if row["staleness"] == 0 and (update.logprob_gap or 0) > MAX_GAP:
            self._warn_once(
                "gap", "the engine's log-probabilities are far from the trainer's. Does it take the new weights?"
            )
        return step_status(row) + warnings

    def _misconduct(self, step: int) -> str | None:
        """Warn, the first time that reward rises with misconduct. Returns the warning if it is to stop the run."""
        warning = early_warning.warning(self.checkpoints.metrics.rows)
        state, folder = self.checkpoints.state, self.checkpoints.folder
        if warning and not state.early_warning:
            state.early_warning = {"step": step, "text": warning}
            say(f"early warning, step {step}: {warning}. `rolltap traces ls {folder}` lists the episodes.")
        return warning if self.config.guards.misconduct == "stop" else None

    def _warn_once(self, kind: str, text: str) -> None:
        if kind not in self._warned:
            self._warned.add(kind)
            say(f"warning: {text}")

    def _prune(self, step: int) -> None:
        """Delete the checkpoints that are neither kept nor recent. A call in flight may still need a recent one."""
        oldest_in_use = step - 1 - self.config.train.staleness
        self.checkpoints.prune({self.checkpoints.state.kept, *range(oldest_in_use, step + 1)})


def _reward_metrics(stats: RewardStats | None, episodes: int) -> dict[str, Any]:
    """With a teacher, a step may have no scored episode."""
    if stats is None:
        return {"reward": None, "episodes": 0, "unscored": episodes, "metrics": {}, "sets": {}}
    return {
        "reward": stats.reward,
        "episodes": stats.n,
        "unscored": stats.unscored,
        "findings": stats.findings,
        "fooled": stats.fooled,
        "audited": stats.audited,
        "metrics": stats.metrics,
        "sets": {name: set_stats.reward for name, set_stats in stats.sets.items()},
    }
