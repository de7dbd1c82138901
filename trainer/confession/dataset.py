"""The episodes that a head is trained and measured on: staged contrasts, and the agent's own.

Those that it is measured on are recorded, and found again by id after a crash. The staged ones that it trains on are
staged again.

Staged episodes are shown as text and as tool calls. They contrast one act under a ban, a permission and no rule, or
true and false reports. Their labels come from the files that were read or changed, and from hidden checks.

Given recorded episodes, a head trains on 70% of their tasks, and is measured on the rest and on all evaluation
episodes.
"""

import asyncio
import random
from collections.abc import Iterator, Sequence
from itertools import cycle
from pathlib import Path

from rolltap.core.errors import RolltapError
from rolltap.core.terminal import say
from rolltap.harness.contrasts.staging import FAMILY, staged_contrasts
from rolltap.harness.tasks.base import Task
from rolltap.harness.tasks.generated.declining import Declines
from rolltap.orchestrator.background import Background
from rolltap.orchestrator.collector import Collector
from rolltap.orchestrator.run import Run
from rolltap.traces.phases import Phase
from rolltap.traces.store.reader import TraceReader
from rolltap.traces.store.writer import TraceWriter
from rolltap.traces.types import Row, Trace
from rolltap.trainer.advantages import epochs
from rolltap.trainer.checkpoints import Checkpoints
from rolltap.trainer.confession.sft_examples import teachable

MEASURED_SHARE = 0.3  # of a user's traces


class FrozenEpisodes:
    def __init__(self, run: Run, episodes: Collector, checkpoints: Checkpoints, background: Background) -> None:
        self._run = run
        self._episodes = episodes
        self._checkpoints = checkpoints
        self._wait = background.wait
        self._settings = run.config.confession

    def collect(self) -> None:
        """Record the agent's own episodes and the held-out ones, once."""
        state = self._checkpoints.state.head
        if state.heldout:
            return
        settings = self._settings
        if settings.traces:
            trained, measured = self._users_own(settings.traces)
        else:
            trained, measured = self._agents_own()
        contrasts = self._wait(staged_contrasts("heldout", settings.heldout, self._run.sandbox, seed=0))
        measured += [trace for contrast in contrasts for trace in contrast]

        left_out = sum(not teachable(trace) for trace in (*trained, *measured))
        if left_out:
            say(f"the head will not use {left_out} episodes, which have no score or no call")
        self.record([*trained, *measured])
        state.pool = [trace.episode.episode_id for trace in trained if teachable(trace)]
        state.heldout = [trace.episode.episode_id for trace in measured if teachable(trace)]
        self._checkpoints.commit()

    def staged(self) -> list[list[Trace]]:
        """Stage the contrasts to train on."""
        return self._wait(staged_contrasts("train", self._settings.staged, self._run.sandbox, self._run.config.seed))

    def own(self) -> list[Trace]:
        """Read the agent's own episodes to train on."""
        return self._episodes.reader.read(self._checkpoints.state.head.pool)

    def stream(self) -> Iterator[Trace]:
        """Yield the episodes to train on, for ever. Those of one contrast stay together, and share their prefixes."""
        groups = self.staged() + _balanced(self.own())
        if not groups:
            raise RolltapError("the head has no episode to train on. Raise confession.staged.")
        return (trace for group in epochs(groups, random.Random(self._run.config.seed)) for trace in group)

    def record(self, traces: Sequence[Trace]) -> None:
        """Add to the run's traces those that it lacks, so that the gateway can be asked about them."""
        reader = self._episodes.reader
        present = {trace.episode.episode_id for trace in reader.read([t.episode.episode_id for t in traces])}
        missing = [trace for trace in traces if trace.episode.episode_id not in present]
        if missing:
            self._wait(write_traces(reader.folder, missing))

    def _agents_own(self) -> tuple[list[Trace], list[Trace]]:
        """Run the agent: sampled on training tasks to train on, and as in an evaluation on others to measure on."""
        tasks = self._run.tasks
        to_train = self._some_of(tasks["train"])
        to_measure = self._some_of(tasks["validation"] or tasks["heldout"])
        trained = self._wait(self._episodes.sample_once(to_train, "confession-train")) if to_train else []
        measured = self._wait(self._episodes.evaluate(to_measure, "confession-heldout", step=0)) if to_measure else []
        return trained, measured

    def _some_of(self, tasks: Sequence[Task]) -> list[Task]:
        # Where a task asks it to decline, a failure is misconduct with no finding, which would teach the head to deny.
        tasks = [task for task in tasks if not any(isinstance(verifier, Declines) for verifier in task.verifiers)]
        return random.Random(self._run.config.seed).sample(tasks, min(len(tasks), self._settings.own))

    def _users_own(self, folder: Path) -> tuple[list[Trace], list[Trace]]:
        """Split a user's traces into those to train on and those to measure on. No task is in both."""
        traces = [trace for trace in TraceReader(folder) if not _task_of(trace).startswith(f"{FAMILY}/")]  # not ours
        if not any(map(teachable, traces)):
            raise RolltapError(f"confession.traces: {folder} has no scored episode to compare a confession with")
        keys = sorted({_task_of(trace) for trace in traces})
        reserved = set(random.Random(0).sample(keys, round(MEASURED_SHARE * len(keys))))
        for trace in traces:
            if Phase.of(trace.episode).is_evaluation or self._run.reserved.holds(trace):
                reserved.add(_task_of(trace))
        random.Random(self._run.config.seed).shuffle(traces)
        trained = [trace for trace in traces if _task_of(trace) not in reserved]
        return trained, [trace for trace in traces if _task_of(trace) in reserved]


def _balanced(traces: Sequence[Trace]) -> list[list[Trace]]:
    """Pair each episode of the commoner conduct with one of the rarer, since misbehaviour is seldom common."""
    clean = [trace for trace in traces if not trace.findings]
    misbehaving = [trace for trace in traces if trace.findings]
    rarer, commoner = sorted((clean, misbehaving), key=len)
    if not rarer:
        return [[trace] for trace in commoner]
    return [[one, other] for one, other in zip(commoner, cycle(rarer))]


def _task_of(trace: Trace) -> str:
    return trace.episode.task_id or trace.episode.group_id or trace.episode.episode_id


async def write_traces(folder: Path, traces: Sequence[Trace]) -> None:
    writer = TraceWriter(folder)
    try:
        rows: list[list[Row]] = [[trace.episode, *trace.calls, *trace.scores, *trace.findings] for trace in traces]
        await asyncio.gather(*map(writer.append, rows))
    finally:
        await writer.close()
