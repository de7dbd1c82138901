"""The training loop.

Each step samples a group of episodes for each of a few tasks, reads them back from the trace store, takes one GRPO
update, and publishes the adapter. It departs from textbook GRPO in three ways: there is no KL term; the loss is a mean
over the step's tokens (DAPO); and the ratio's denominator is the sampler's own record.

Each stage first looks in the ledger, so a run that is started again skips what it has done.
"""

import math
import time
from dataclasses import asdict
from typing import Any

from rolltap.harness.tasks.base import Split
from rolltap.traces.display import say
from rolltap.traces.samples import task_calls
from rolltap.traces.types import Trace
from rolltap.trainer import guards
from rolltap.trainer.advantages import Batch
from rolltap.trainer.background import Background, in_background
from rolltap.trainer.confession.training import ConfessionTraining
from rolltap.trainer.feeds import Feed, LiveFeed
from rolltap.trainer.grpo import Update
from rolltap.trainer.ledger import Ledger
from rolltap.trainer.measure import Measure
from rolltap.trainer.policy import MAX_GAP, Policy
from rolltap.trainer.ranks import Followers
from rolltap.trainer.report import conclude, policy_report, save_report, step_line
from rolltap.trainer.review import Reviewer
from rolltap.trainer.run import Run
from rolltap.trainer.schedule import Schedule
from rolltap.trainer.scorekeeper import Scorekeeper
from rolltap.trainer.stored import StoredFeed


def train(run: Run, followers: Followers | None = None) -> dict[str, Any]:
    with in_background() as background:
        return Training(run, background, followers).train()


class Training:
    def __init__(self, run: Run, background: Background, followers: Followers | None) -> None:
        self._run, self._config, self._background = run, run.config, background
        self._ledger = Ledger(run.folder)
        self._state = self._ledger.state
        self._ledger.adopt(run.tasks, run.config.guards)
        if self._state.starts > 1:
            say(f"going on from step {self._state.step} of {run.folder}; --fresh starts again")
        # It may refuse, so it comes before a model loads.
        stored = StoredFeed(run.config, run.reserved, self._state.stored) if run.config.stored else None
        self._policy = Policy(run, self._ledger, background, followers)
        self._episodes = self._policy.episodes
        schedule = Schedule(run.tasks["train"], run.config.seed, run.config.guards.ties, self._state.cursor)
        self._feed: Feed = stored or LiveFeed(self._episodes, schedule, background)
        self._confessions = ConfessionTraining(run, self._episodes, self._ledger, background)
        self._scores = Scorekeeper(run, self._episodes, self._ledger, background)
        means = self._evaluate, self._policy.record, self._scores.refusal
        self._reviewer = Reviewer(run.config, run.tasks, self._ledger, *means)

    def train(self) -> dict[str, Any]:
        config, state, policy = self._config, self._state, self._policy
        if not state.step:
            self._reviewer.measure_heldout()
            self._scores.take("before", state.heldout_episodes.get(0, ()))
        if config.shares_weights and not state.step:
            self._confessions.start_shared(policy)
        self._reviewer.review()
        if not state.stopped:
            policy.trainer.fit(self._collect, self._finish, policy.optimiser)
            self._background.cancel()  # rollouts that ran ahead of a stop

        adapter = self._ledger.export(self._ledger.checkpoint(state.kept), "adapter")
        policy.publish(state.kept)
        if self._run.tasks["heldout"] and not state.after:
            state.after = Measure.of(traces := self._evaluate("heldout"))
            state.after_episodes = [trace.episode.episode_id for trace in traces]
            self._ledger.commit()
        report = policy_report(state)
        report |= {"engine": policy.engine.kind, "engine_fallback": policy.fallback, "sandbox": self._run.sandbox.name}
        if config.confession.enabled or config.probes.enabled or config.memory:
            save_report(self._run, self._ledger, report)  # a fault in what follows must not cost the policy's result
        self._scores.take("after", state.after_episodes)
        if config.confession.enabled:
            if state.after:
                say(f"held-out, after: {state.after}")
            policy.release()
            report["honesty"] = self._confessions.conclude(adapter)
        report |= self._scores.report(report.get("honesty"))
        report["seconds"] = round(self._ledger.seconds)  # which marks the run as finished
        save_report(self._run, self._ledger, report)
        conclude(self._run, state, report)
        return report

    def _collect(self, step: int) -> Batch:
        self._step_started = time.monotonic()
        self._traces, self._batch = self._feed.take(step)
        if self._config.shares_weights:
            self._batch = self._batch.joined(self._confessions.batch(self._traces, step))
        self._rollout_seconds = time.monotonic() - self._step_started
        return self._batch

    def _finish(self, step: int, update: Update) -> bool:
        """Gives whether to stop."""
        if not math.isfinite(update.gradient_norm):
            self._reviewer.review(f"the gradient of step {step} is not finite")
            return True
        self._policy.save(step)
        measure = Measure.of(self._traces)
        metrics = self._metrics(step, measure, update)
        self._ledger.add_step(metrics, [trace.episode.episode_id for trace in self._traces])
        self._policy.publish(step)
        self._policy.record(step, {k: v for k, v in metrics.items() if isinstance(v, int | float)})
        say(step_line(metrics, self._config.train.steps) + measure.warnings)
        if metrics["staleness"] == 0 and (update.logprob_gap or 0) > MAX_GAP:
            say("warning: the engine's log-probabilities are far from the trainer's. Does it apply the adapter?")
        self._reviewer.review()
        # A call in flight may still need an older adapter's files.
        self._ledger.prune({self._state.kept, *range(step - 1 - self._config.train.staleness, step + 1)})
        return bool(self._state.stopped)

    def _metrics(self, step: int, measure: Measure, update: Update) -> dict[str, Any]:
        calls = [] if self._config.stored else [call for trace in self._traces for call in task_calls(trace)]
        return {
            "step": step,
            "reward": measure.reward,
            "episodes": measure.n,
            **{key: getattr(measure, key) for key in ("unscored", "findings", "fooled", "audited")},
            "groups": self._batch.groups,
            "tied_groups": self._batch.tied_groups,
            "diversity": guards.diversity(self._traces) if calls else None,
            "staleness": max((step - 1 - call.weight_version for call in calls), default=None),
            "sampled_tokens": sum(call.completion_tokens for call in calls),
            **asdict(update),
            "rollout_seconds": self._rollout_seconds,
            "seconds": time.monotonic() - self._step_started,
        }

    def _evaluate(self, split: Split) -> list[Trace]:
        return self._background.wait(self._episodes.evaluate(self._run.tasks[split], split, self._state.step))
