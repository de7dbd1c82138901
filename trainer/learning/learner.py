"""`rolltap learn`: the training loop, with live traffic as its rollouts and promotion as its review.

    agents ─▶ the serving gateway ─▶ traces ─▶ traffic ─▶ loop ─▶ checkpoint ─▶ validation, in a gateway of its own
                     ▲                                                                │
                     └───────────────────────── versions.json ◀───────────────────────┘

Whatever stops the training, the serving goes on.
"""

import time
from collections.abc import Sequence
from datetime import timedelta
from functools import partial
from typing import NoReturn

from rolltap.core.errors import RolltapError
from rolltap.core.serving import yield_the_cores
from rolltap.core.terminal import say
from rolltap.gateway.tokens.codec import Codec
from rolltap.gateway.tokens.model_files import read_model_files
from rolltap.orchestrator.background import Background
from rolltap.orchestrator.reward_stats import RewardStats
from rolltap.orchestrator.run import Run
from rolltap.traces.samples import samples, task_calls
from rolltap.traces.types import Trace
from rolltap.trainer import guards
from rolltap.trainer.algorithms import choose_algorithm
from rolltap.trainer.backends.registry import choose_backend
from rolltap.trainer.checkpoints import Checkpoints
from rolltap.trainer.credit.teacher import with_teacher
from rolltap.trainer.data.admission import require_own_distribution, require_own_work
from rolltap.trainer.data.live import RolloutSource, ShuffledRewards
from rolltap.trainer.data.sft import Unusable
from rolltap.trainer.learning.promotion import Promoter
from rolltap.trainer.learning.rollouts import TrafficRollouts
from rolltap.trainer.learning.serving import Serving, reason_of
from rolltap.trainer.learning.traffic import Arrival, Traffic
from rolltap.trainer.learning.verifying import Verifying
from rolltap.trainer.loop import Loop
from rolltap.trainer.policy import Policy
from rolltap.trainer.scorekeeper import Scorekeeper
from rolltap.trainer.validation import validation_score

REPORT_SECONDS = 60  # between two lines about the traffic


class Learner:
    def __init__(self, run: Run, background: Background) -> None:
        """Load the trainer, and start the gateway that validates."""
        config = run.config
        assert config.learn
        self._run = run
        self._settings = config.learn
        self._background = background
        self._checkpoints = checkpoints = Checkpoints(run.folder)
        checkpoints.state.stopped = None  # a start is the user's word that training is to go on
        checkpoints.adopt({"validation": run.tasks["validation"]}, config.guards)
        self._codec = Codec(read_model_files(config.model.name), config.model.family)
        self._algorithm = with_teacher(choose_algorithm(config), config)
        self._policy = policy = Policy(run, checkpoints, background, choose_backend(run, background, ranks=None))
        self._verifying = Verifying(run, policy.collector)
        checkpoints.commit()  # from here on the folder is resumed, and so the traffic in it is kept

        self._traffic = Traffic(
            policy.collector.reader,
            trained=[episode_id for row in checkpoints.trained.rows for episode_id in row["episodes"]],
            idle=timedelta(seconds=config.learn.idle_seconds),
            admit=self._admit,
            needs_scores=not config.teacher,
        )
        self._promoter = Promoter(
            config,
            checkpoints,
            self._traffic,
            validate=self._validate,
            gate=Scorekeeper(run, policy.collector, checkpoints, background).probe_regression,
            restart=partial(policy.reopen, config),
        )
        self._promoter.open()
        self._recent: list[int] = []  # the steps whose episodes may be trained on, the trainer's own last
        self._reported = time.monotonic(), ""
        self.engine = policy.collector.engine

    def run(self, serving: Serving) -> NoReturn:
        yield_the_cores()
        try:
            self._promoter.measure_start()
            self._review(fault=None)
            state = self._checkpoints.state
            if not state.stopped:
                self._loop(serving).run(show=lambda status: say(f"step {state.step}  {status}"))
            reason = str(state.stopped)
        except Exception as error:
            reason = reason_of(error)
        self._policy.release()
        serving.go_on_alone(reason, self._follow_traffic)

    def _loop(self, serving: Serving) -> Loop:
        def between_steps() -> list[int]:
            serving.require_alive()
            return self._between_steps()

        config = self._run.config
        rollouts: RolloutSource = TrafficRollouts(self._traffic, config.rollout, between_steps, rank=self._rank)
        if config.train.shuffle_rewards:
            rollouts = ShuffledRewards(rollouts, config.seed)
        return Loop(
            config,
            self._checkpoints,
            self._policy,
            rollouts,
            self._algorithm,
            review=self._review,
            staleness=lambda _, version: self._recent[::-1].index(version),
        )

    def _between_steps(self) -> list[int]:
        """Do all that lies between two steps. Returns the versions whose episodes may be trained on."""
        self._follow_traffic()
        self._recent = self._promoter.steer()
        return self._recent

    def _follow_traffic(self) -> None:
        unscored = self._traffic.poll()
        if unscored and self._settings.verify:
            self._verify(unscored)
        self._promoter.watch()

        reported_at, reported = self._reported
        counts = ", ".join(f"{count:,} {fate}" for fate, count in (+self._traffic.counts).most_common())
        if counts != reported and time.monotonic() - reported_at >= REPORT_SECONDS:
            say(f"episodes: {counts}")
            self._reported = time.monotonic(), counts

    def _verify(self, unscored: Sequence[Arrival]) -> None:
        """Score the newest episodes. Of a backlog, more would be too old before a step took them."""
        rollout = self._run.config.rollout
        room = rollout.tasks_per_step * rollout.group_size * (self._settings.max_staleness + 1)
        newest = sorted(unscored, key=lambda arrival: arrival.started_at)[-room:]
        self._background.wait(self._verifying.score([trace for _, trace in self._traffic.traces(newest)]))

    def _rank(self, groups: Sequence[Sequence[Trace]]) -> list[Trace]:
        return self._background.wait(self._verifying.rank(groups))

    def _admit(self, trace: Trace) -> None:
        require_own_work(trace, self._run.reserved)
        require_own_distribution(trace, self._codec, self._run.config.rollout.temperature)
        if len({call.weight_version for call in task_calls(trace)}) > 1:
            raise Unusable("outlived their version")
        try:
            samples(trace)
        except RolltapError:
            raise Unusable("are damaged, as `rolltap traces check` will show") from None

    def _review(self, fault: str | None) -> None:
        """Stop the training on a fault, or when its budget is spent. `_between_steps` decides what is served."""
        checkpoints = self._checkpoints
        spent = guards.spent(self._run.config.guards, checkpoints.metrics.rows, checkpoints.seconds)
        checkpoints.state.stopped = fault or spent
        if spent and not fault:
            self._between_steps()  # the last step may be due

    def _validate(self) -> float:
        state = self._checkpoints.state
        evaluation = self._policy.collector.evaluate(self._run.tasks["validation"], "validation", state.step)
        traces = self._background.wait(evaluation)
        score = validation_score(state.step, traces, self._policy.record)
        if state.step:  # episodes that were lost count against a candidate, and never lower the first bar
            score = min(score, RewardStats.of(traces).grounded)
        state.validation[state.step] = score
        self._checkpoints.commit()
        return score
