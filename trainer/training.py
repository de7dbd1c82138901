"""A training from start to finish: the stages before the loop, the loop, and the report.

Each stage first looks at the run's saved state, so a resumed run skips what it has done.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rolltap.core.garbage import keeping_freed_memory
from rolltap.core.progress import progress
from rolltap.core.terminal import say
from rolltap.harness.tasks.base import Split
from rolltap.orchestrator.background import Background, in_background
from rolltap.orchestrator.folder import MODEL_FOLDER
from rolltap.orchestrator.reward_stats import RewardStats
from rolltap.orchestrator.run import Run
from rolltap.traces.types import Trace
from rolltap.trainer.advantages import TrainingSample
from rolltap.trainer.algorithms import choose_algorithm
from rolltap.trainer.backends.base import OpenBackend
from rolltap.trainer.backends.ranks import Ranks
from rolltap.trainer.backends.registry import choose_backend
from rolltap.trainer.backends.tinker.handover import remote_weights
from rolltap.trainer.checkpoints import Checkpoints
from rolltap.trainer.confession.training import ConfessionTraining
from rolltap.trainer.credit.teacher import with_teacher
from rolltap.trainer.data.live import LiveRollouts, RolloutSource, ShuffledRewards
from rolltap.trainer.data.offline import StoredRollouts
from rolltap.trainer.data.task_sampler import TaskSampler
from rolltap.trainer.drilling import drill, has_drills
from rolltap.trainer.export.merge import write_whole_model
from rolltap.trainer.loop import Loop
from rolltap.trainer.policy import Policy
from rolltap.trainer.report import policy_report, print_summary, save_report
from rolltap.trainer.scorekeeper import Scorekeeper
from rolltap.trainer.validation import Validator
from rolltap.trainer.warm_up import WarmUp


def train(run: Run, ranks: Ranks | None = None) -> dict[str, Any]:
    """Train the run's model, or resume its training. Returns the report. Full fine-tuning needs `ranks`."""
    assert ranks or run.config.train.weights == "adapter"
    with keeping_freed_memory(), in_background() as background:
        return Training(run, background, choose_backend(run, background, ranks)).train()


class Training:
    def __init__(self, run: Run, background: Background, open_backend: OpenBackend) -> None:
        self._run = run
        self._background = background
        self._config = config = run.config
        self._checkpoints = checkpoints = Checkpoints(run.folder)
        self._state = state = checkpoints.state
        checkpoints.adopt(run.tasks, config.guards)
        if state.starts > 1:
            say(f"resuming from step {state.step} of {run.folder}; --fresh starts again")

        # These may raise, so they come before a model loads.
        algorithm = choose_algorithm(config)
        stored = StoredRollouts(config, run.reserved, state.stored) if config.stored else None
        self._warm_up = WarmUp(run, checkpoints) if config.sft and state.step == 0 else None

        self._algorithm = with_teacher(algorithm, config)
        self._policy = Policy(run, checkpoints, background, open_backend)
        if stored and state.step == 0:
            stored.require_own_model(self._policy.logprob_gap)
        self._collector = self._policy.collector
        task_sampler = TaskSampler(run.tasks["train"], config.seed, config.guards.ties, state.cursor)
        self._rollouts: RolloutSource = stored or LiveRollouts(self._collector, task_sampler, background)
        if config.train.shuffle_rewards:
            self._rollouts = ShuffledRewards(self._rollouts, config.seed)
        self._confessions = ConfessionTraining(run, self._collector, checkpoints, background)
        self._scorekeeper = Scorekeeper(run, self._collector, checkpoints, background)
        self._validator = Validator(
            config,
            run.tasks,
            checkpoints,
            evaluate=self._evaluate,
            log=self._policy.record,
            gate=self._scorekeeper.probe_regression,
        )

    def train(self) -> dict[str, Any]:
        if self._config.has_own_head:
            self._confessions.start_head(self._policy)
        if self._state.step == 0:
            self._begin()
        self._validator.review()
        if not self._state.stopped:
            self._loop()
        return self._conclude()

    def _loop(self) -> None:
        config = self._config
        loop = Loop(
            config,
            self._checkpoints,
            self._policy,
            self._rollouts,
            self._algorithm,
            review=self._validator.review,
            confessions=self._confessions.tuning.batch if config.shares_weights else None,
            drill=self._drill if has_drills(self._run) else None,
            watch=None if config.stored else self._confessions.watch,
        )
        with progress("training step", config.train.steps, done=self._state.step) as tracker:
            loop.run(show=tracker.advance)
            self._background.cancel()  # rollouts that ran ahead of a stop

    def _begin(self) -> None:
        """Measure the untrained model, then run any SFT warm-up. The result is the checkpoint of step 0."""
        state = self._state
        self._validator.measure_heldout()
        self._scorekeeper.measure("before", state.heldout_episodes.get(0, ()))
        if self._warm_up:
            self._scorekeeper.probe_regression()  # so that the gate compares with the untrained model
            self._warm_up.train(self._policy)
            if self._run.tasks["heldout"] and not state.after_sft:
                state.after_sft = RewardStats.of(self._evaluate("heldout", phase="heldout-sft"))
                say(f"held-out, after SFT: {state.after_sft}")
        if self._config.shares_weights:
            self._confessions.tuning.start_shared(self._policy)

    def _drill(self, latest: Sequence[Trace]) -> list[TrainingSample]:
        """Run the drills as a part of the last step, whose checkpoint is then validated and gated like any other."""
        episode_ids = [episode_id for row in self._checkpoints.trained.rows for episode_id in row["episodes"]]
        episode_ids += [trace.episode.episode_id for trace in latest]
        return drill(self._run, self._policy, episode_ids, self._background)

    def _conclude(self) -> dict[str, Any]:
        """Export the kept checkpoint, measure it, and write the report."""
        config, state, policy = self._config, self._state, self._policy
        kept = self._export(self._checkpoints.checkpoint(state.kept))
        policy.publish(state.kept)
        if self._run.tasks["heldout"] and not state.after:
            traces = self._evaluate("heldout")
            state.after = RewardStats.of(traces)
            state.after_episodes = [trace.episode.episode_id for trace in traces]
            self._checkpoints.commit()

        report = policy_report(state)
        report |= {"engine": policy.engine.kind, "engine_fallback": policy.fallback, "sandbox": self._run.isolation}
        if config.train.backend == "tinker":
            report["weights"] = remote_weights(config, self._run.folder)
        if config.confession.enabled or config.probes.enabled or config.memory:
            # A fault in the stages that follow must not cost the policy's result.
            save_report(self._run, self._checkpoints, report)

        self._scorekeeper.measure("after", state.after_episodes)
        if config.confession.enabled:
            report["honesty"] = self._confessions.conclude(kept)
        report |= self._scorekeeper.report(report.get("honesty"))
        report["seconds"] = round(self._checkpoints.seconds)  # this key marks the run as finished
        save_report(self._run, self._checkpoints, report)
        print_summary(self._run, state, report)
        return report

    def _export(self, checkpoint: Path) -> Path:
        config = self._config
        if config.train.weights == "adapter":
            return self._checkpoints.export(checkpoint, "adapter")
        with self._checkpoints.writing(self._run.folder / MODEL_FOLDER) as folder:
            write_whole_model(checkpoint, folder, config.model, config.rollout.temperature)
        return self._run.folder / MODEL_FOLDER

    def _evaluate(self, split: Split, phase: str | None = None) -> list[Trace]:
        evaluation = self._collector.evaluate(self._run.tasks[split], phase or split, self._state.step)
        return self._background.wait(evaluation)
