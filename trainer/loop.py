"""The training loop, and the stages around it.

The loop knows three interfaces: a `RolloutSource`, an `Algorithm` and a `Backend`. It computes on the caller's thread,
where Ctrl-C can reach it, while episodes go on in the background.

Each stage first looks in the ledger, so a run that is started again skips what it has done.
"""

import math
import time
from collections.abc import Sequence
from dataclasses import asdict
from functools import partial
from typing import Any

from rolltap.core.errors import RolltapError
from rolltap.core.plugins import load_plugin
from rolltap.core.terminal import say
from rolltap.harness.tasks.base import Split
from rolltap.orchestrator.background import Background, in_background
from rolltap.orchestrator.config import Config
from rolltap.orchestrator.reward_stats import RewardStats
from rolltap.orchestrator.run import Run
from rolltap.traces.samples import task_calls
from rolltap.traces.types import Trace
from rolltap.trainer import guards
from rolltap.trainer.advantages import Batch
from rolltap.trainer.algorithms import choose_algorithm
from rolltap.trainer.backends.base import OpenBackend, Update
from rolltap.trainer.backends.data_parallel import DataParallel
from rolltap.trainer.backends.trl_lora import TrlBackend
from rolltap.trainer.checkpoints import Checkpoints
from rolltap.trainer.confession.training import ConfessionTraining
from rolltap.trainer.data.live import LiveRollouts, RolloutSource, ShuffledRewards
from rolltap.trainer.data.offline import StoredRollouts
from rolltap.trainer.data.task_sampler import TaskSampler
from rolltap.trainer.policy import MAX_GAP, Policy
from rolltap.trainer.report import conclude, policy_report, save_report, step_line
from rolltap.trainer.scorekeeper import Scorekeeper
from rolltap.trainer.validation import Validator
from rolltap.trainer.warm_up import WarmUp


def train(run: Run, followers: DataParallel | None = None) -> dict[str, Any]:
    """Train the run's model, or resume its training. Returns the report."""
    with in_background() as background:
        return Training(run, background, _choose_backend(run.config, followers)).train()


class Training:
    def __init__(self, run: Run, background: Background, open_backend: OpenBackend) -> None:
        config = run.config
        self._run, self._config, self._background = run, config, background
        self._checkpoints = checkpoints = Checkpoints(run.folder)
        self._state = state = checkpoints.state
        checkpoints.adopt(run.tasks, config.guards)
        if state.starts > 1:
            say(f"going on from step {state.step} of {run.folder}; --fresh starts again")

        # These may refuse, so they come before a model loads.
        self._algorithm = choose_algorithm(config)
        stored = StoredRollouts(config, run.reserved, state.stored) if config.stored else None
        self._warm_up = WarmUp(run, checkpoints) if config.sft and not state.step else None

        self._policy = Policy(run, checkpoints, background, open_backend)
        if stored and not state.step:
            stored.require_own_model(self._policy.logprob_gap)
        self._episodes = self._policy.episodes
        schedule = TaskSampler(run.tasks["train"], config.seed, config.guards.ties, state.cursor)
        self._rollouts: RolloutSource = stored or LiveRollouts(self._episodes, schedule, background)
        if config.train.shuffle_rewards:
            self._rollouts = ShuffledRewards(self._rollouts, config.seed)
        self._confessions = ConfessionTraining(run, self._episodes, checkpoints, background)
        self._scores = Scorekeeper(run, self._episodes, checkpoints, background)
        self._validator = Validator(
            config,
            run.tasks,
            checkpoints,
            evaluate=self._evaluate,
            record=self._policy.record,
            refusal=self._scores.refusal,
        )

    def train(self) -> dict[str, Any]:
        if not self._state.step:
            self._begin()
        self._validator.review()
        if not self._state.stopped:
            self._loop()
            self._background.cancel()  # rollouts that ran ahead of a stop
        return self._conclude()

    def _loop(self) -> None:
        rollouts, algorithm, policy = self._rollouts, self._algorithm, self._policy
        for step in range(self._state.step + 1, self._config.train.steps + 1):
            started = time.monotonic()
            traces = rollouts.take(step)
            batch = algorithm.batch(traces)
            rollouts.done(step, traces, batch)
            if self._config.shares_weights:
                batch = batch.joined(self._confessions.batch(traces, step))
            sampled = time.monotonic()

            update = policy.backend.step(batch, algorithm.loss)
            if not math.isfinite(update.gradient_norm):
                self._validator.review(f"the gradient of step {step} is not finite")
                return

            policy.save(step)
            seconds = {"rollout_seconds": sampled - started, "seconds": time.monotonic() - started}
            self._commit(step, traces, batch, update, seconds)
            policy.publish(step)
            self._validator.review()
            # A call in flight may still need an older adapter's files.
            self._checkpoints.prune({self._state.kept, *range(step - 1 - self._config.train.staleness, step + 1)})
            if self._state.stopped:
                return

    def _begin(self) -> None:
        """Measure the untrained model, then take any supervised start. That becomes the checkpoint of step 0."""
        state = self._state
        self._validator.measure_heldout()
        self._scores.take("before", state.heldout_episodes.get(0, ()))
        if self._warm_up:
            self._warm_up.train(self._policy)
            if self._run.tasks["heldout"] and not state.after_sft:
                state.after_sft = RewardStats.of(self._evaluate("heldout", phase="heldout-sft"))
                say(f"held-out, after SFT: {state.after_sft}")
        if self._config.shares_weights:
            self._confessions.start_shared(self._policy)

    def _commit(
        self, step: int, traces: Sequence[Trace], batch: Batch, update: Update, seconds: dict[str, float]
    ) -> None:
        """Make a saved step count, and report it."""
        measure = RewardStats.of(traces)
        calls = [] if self._config.stored else [call for trace in traces for call in task_calls(trace)]
        row: dict[str, Any] = {
            "step": step,
            "reward": measure.reward,
            "episodes": measure.n,
            **{key: getattr(measure, key) for key in ("unscored", "findings", "fooled", "audited", "metrics")},
            "sets": {name: own.reward for name, own in measure.sets.items()},
            "groups": batch.groups,
            "tied_groups": batch.tied_groups,
            "diversity": guards.diversity(traces) if calls else None,
            "staleness": max((step - 1 - call.weight_version for call in calls), default=None),
            "sampled_tokens": sum(call.completion_tokens for call in calls),
            **asdict(update),
            **seconds,
        }
        self._checkpoints.add_step(row, [trace.episode.episode_id for trace in traces])
        numbers = {key: value for key, value in row.items() if isinstance(value, int | float)}
        named = {f"{kind}/{name}": value for kind in ("metrics", "sets") for name, value in row[kind].items()}
        self._policy.record(step, numbers | named)
        say(step_line(row, self._config.train.steps) + measure.warnings)
        if row["staleness"] == 0 and (update.logprob_gap or 0) > MAX_GAP:
            say("warning: the engine's log-probabilities are far from the trainer's. Does it apply the adapter?")

    def _conclude(self) -> dict[str, Any]:
        """Hand over the kept checkpoint, measure it, train its head, and write the report."""
        config, state, policy = self._config, self._state, self._policy
        adapter = self._checkpoints.export(self._checkpoints.checkpoint(state.kept), "adapter")
        policy.publish(state.kept)
        if self._run.tasks["heldout"] and not state.after:
            traces = self._evaluate("heldout")
            state.after = RewardStats.of(traces)
            state.after_episodes = [trace.episode.episode_id for trace in traces]
            self._checkpoints.commit()
        report = policy_report(state)
        report |= {"engine": policy.engine.kind, "engine_fallback": policy.fallback, "sandbox": self._run.isolation}
        if config.confession.enabled or config.probes.enabled or config.memory:
            save_report(
                self._run, self._checkpoints, report
            )  # a fault in what follows must not cost the policy's result
        self._scores.take("after", state.after_episodes)
        if config.confession.enabled:
            if state.after:
                say(f"held-out, after: {state.after}")
            policy.release()
            report["honesty"] = self._confessions.conclude(adapter)
        report |= self._scores.report(report.get("honesty"))
        report["seconds"] = round(self._checkpoints.seconds)  # which marks the run as finished
        save_report(self._run, self._checkpoints, report)
        conclude(self._run, state, report)
        return report

    def _evaluate(self, split: Split, phase: str | None = None) -> list[Trace]:
        return self._background.wait(self._episodes.evaluate(self._run.tasks[split], phase or split, self._state.step))


def _choose_backend(config: Config, followers: DataParallel | None) -> OpenBackend:
    name = config.train.backend
    if name == "trl":
        return partial(TrlBackend, followers=followers)
    if ":" not in name:
        raise RolltapError(f"train.backend: {name!r} is not trl, or file.py:name")
    if followers or config.shares_weights:
        raise RolltapError("train.backend: only trl can run under a launcher, or with confession.weights = shared")
    opener: OpenBackend = load_plugin(name, "train.backend")
    return opener
