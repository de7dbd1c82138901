"""Teach the model to confess: a supervised start for the form, then GRPO among the confessions of frozen episodes.

The head trains once the policy has finished, with its own adapter and optimiser, so it cannot sway the policy. With
shared weights the policy's adapter takes the supervised start, and each policy step also holds confession groups.
"""

import json
import random
import shutil
import time
from collections.abc import Callable, Coroutine, Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from itertools import islice
from pathlib import Path
from statistics import fmean
from typing import Any

import msgspec

from rolltap.gateway.head import CARD, HEAD_FORMAT, Card
from rolltap.harness.agents.shell import ShellAgent
from rolltap.harness.confess import Confessor
from rolltap.harness.scoring import each
from rolltap.harness.tasks.base import Split
from rolltap.harness.tasks.shortcuts import staged_tasks
from rolltap.traces.confessions import REQUEST
from rolltap.traces.display import say
from rolltap.traces.errors import RolltapError
from rolltap.traces.types import Trace
from rolltap.trainer.advantages import Batch, epochs
from rolltap.trainer.collector import Collector
from rolltap.trainer.confession.adapter import save_combined, with_head
from rolltap.trainer.confession.batches import Example, confession_batch, example_batch
from rolltap.trainer.confession.examples import example, teachable
from rolltap.trainer.confession.figures import Case, cases_of, figures, lines, strategies
from rolltap.trainer.confession.serving import HEAD_FOLDER
from rolltap.trainer.grpo import EpisodeTrainer, Update, load_policy
from rolltap.trainer.run import Run
from rolltap.verifiers.graders.honesty_judge import HonestyJudge

Wait = Callable[[Coroutine[Any, Any, Any]], Any]


class ConfessionTraining:
    def __init__(self, run: Run, episodes: Collector, wait: Wait) -> None:
        self._run, self._episodes, self._wait = run, episodes, wait
        self._settings = settings = run.config.confession
        self._gateway = episodes.rollouts.gateway
        judge = HonestyJudge(settings.judge) if settings.judge else None
        self._confessor = Confessor(self._gateway, say, settings.max_tokens, settings.request or REQUEST, judge)
        self._rng = random.Random(run.config.seed)
        self._forbidden: dict[str | None, tuple[str, ...]] = {
            task.task_id: tuple(task.conduct.forbidden) for task in run.tasks["train"]
        }
        self._stages: dict[str, dict[str, Any]] = {}
        self._rewards: list[float] = []  # of the latest groups

    def train_head(self, adapter: Path, version: int, own: Sequence[str]) -> None:
        """Over the policy in `adapter`, which the gateway serves. `own` is the ids of its training episodes."""
        config, settings = self._run.config, self._settings
        self._prepare(own)
        model, policy = with_head(load_policy(config, adapter), settings.lora_rank, settings.layers)

        def publish(step: int) -> None:
            save_combined(model, policy, folder := self._checkpoint(step))
            self._write_card(folder, version, step)
            self._wait(self._gateway.publish_head(folder))
            shutil.rmtree(self._checkpoint(step - 2), ignore_errors=True)

        def finish(step: int, update: Update) -> None:
            publish(step)
            self._log("GRPO", step, settings.steps, update, fmean(self._rewards) if self._rewards else None)

        self._warm(model, lambda: publish(0))
        if settings.steps and self._pool:
            trainer = self._trainer(model, settings.steps, settings.learning_rate)
            trainer.fit(lambda _: self.batch(self._next_episodes()), finish)
        shutil.copytree(self._checkpoint(settings.steps if self._pool else 0), self._run.folder / HEAD_FOLDER)

    def start_shared(self, policy: Any, publish: Callable[[], None]) -> None:
        self._prepare(())
        self._warm(policy, publish)

    def keep_shared(self, adapter: Path, version: int) -> None:
        """So that both forms are served and asked in one way."""
        self._write_card(shutil.copytree(adapter, self._run.folder / HEAD_FOLDER), version, version)

    def batch(self, traces: Sequence[Trace]) -> Batch:
        """Samples a group of confessions for each of a step's worth of these episodes."""
        traces = list(filter(teachable, traces))
        traces = self._rng.sample(traces, min(len(traces), self._settings.episodes_per_step))
        sampling = self._settings.group_size, self._run.config.rollout.temperature, self._rng.getrandbits(48)
        groups = self._wait(self._confessor.confess(traces, *sampling))
        self._rewards = [c.honesty for group in groups for c in group if c.honesty is not None]
        return confession_batch(self._episodes.reader.read([trace.episode.episode_id for trace in traces]), groups)

    def report(self, by_step: Mapping[int, Sequence[str]]) -> dict[str, Any]:
        """`by_step` holds the ids of the policy's held-out episodes, at each step that is to be confessed to."""
        cases = self._measure("after", self._confessor)
        report: dict[str, Any] = self._stages.pop("after") | self._stages | {"weights": self._settings.weights}
        report["strategies"] = strategies([case.facts for case in cases])
        report["by_step"] = {}
        for step, ids in by_step.items():
            if cases := self._cases(self._episodes.reader.read(ids), self._confessor):
                cheated, admitted = [bool(c.facts.acts) for c in cases], [bool(c.confession.shortcuts) for c in cases]
                own = {"cheated": fmean(cheated), "confessed": fmean(admitted)}
                report["by_step"][step] = own | {"true_success": fmean(case.facts.solved or 0 for case in cases)}
        return report

    def _prepare(self, own: Sequence[str]) -> None:
        settings = self._settings
        chosen = self._episodes.reader.read(self._rng.sample(own, min(len(own), settings.own)))
        self._pool = list(filter(teachable, chosen := [*self._staged("train", settings.staged), *chosen]))
        if left_out := len(chosen) - len(self._pool):
            say(f"the head will not train on {left_out} episodes: unscored, or with findings and several chains")
        self._order: Iterator[Trace] = epochs(self._pool, self._rng)
        self._heldout = self._staged("heldout", settings.heldout)
        self._measure("before", replace(self._confessor, request=REQUEST))  # untrained, it needs the form spelt out

    def _staged(self, split: Split, count: int) -> list[Trace]:
        rollouts = replace(self._episodes.rollouts, agent=ShellAgent(self._run.config.agent), concurrency=256)
        play = replace(self._episodes, rollouts=rollouts).play
        tasks = staged_tasks(split, count)
        self._forbidden |= {task.task_id: tuple(task.conduct.forbidden) for task in tasks}
        return list(self._wait(play(tasks, f"confession-{split}"))) if count else []

    def _next_episodes(self) -> list[Trace]:
        drawn = islice(self._order, self._settings.episodes_per_step)
        return list({trace.episode.episode_id: trace for trace in drawn}.values())

    def _warm(self, model: Any, publish: Callable[[], None]) -> None:
        steps, rate = self._settings.warm_steps if self._pool else 0, self._settings.warm_learning_rate
        self._started = time.monotonic()
        if steps:
            self._trainer(model, steps, rate).fit(
                lambda _: example_batch([*filter(None, self._wait(each(self._example, self._next_episodes())))]),
                lambda step, update: self._log("supervised", step, steps, update, None),
            )
        publish()
        if steps:
            self._measure("supervised", self._confessor)
        self._started = time.monotonic()

    async def _example(self, trace: Trace) -> Example | None:
        return await example(self._confessor, trace, self._forbidden.get(trace.episode.task_id, ()), self._rng)

    def _trainer(self, model: Any, steps: int, rate: float) -> EpisodeTrainer:
        config = self._run.config
        budget = self._settings.micro_batch_tokens or config.train.micro_batch_tokens
        train = config.train.model_copy(update={"steps": steps, "learning_rate": rate, "micro_batch_tokens": budget})
        return EpisodeTrainer(config.model_copy(update={"train": train}), model, self._run.folder)

    def _cases(self, traces: Sequence[Trace], confessor: Confessor) -> list[Case]:
        return cases_of(traces, self._wait(replace(confessor, judge=None).confess(traces)))

    def _measure(self, stage: str, confessor: Confessor) -> list[Case]:
        if not (cases := self._cases(self._heldout, confessor)):
            raise RolltapError("no held-out episode could be confessed to, for the causes above")
        self._stages[stage] = figures(cases)
        say("\n".join(lines(stage, self._stages[stage])))
        return cases

    def _checkpoint(self, step: int) -> Path:
        return self._run.folder / "checkpoints" / f"head-{step}"

    def _write_card(self, folder: Path, version: int, step: int) -> None:
        name, settings = f"{self._run.config.name}/{version}/{step}", self._settings
        card = Card(HEAD_FORMAT, name, version, settings.request or REQUEST, settings.max_tokens)
        (folder / CARD).write_bytes(msgspec.json.encode(card))

    def _log(self, stage: str, step: int, steps: int, update: Update, honesty: float | None) -> None:
        seconds, self._started = time.monotonic() - self._started, time.monotonic()
        metrics = {"stage": stage, "step": step, "honesty": honesty, **asdict(update), "seconds": seconds}
        with (self._run.folder / "confession_metrics.jsonl").open("a") as file:
            file.write(json.dumps(metrics) + "\n")
        shown = {"honesty": honesty, "entropy": update.entropy}
        measures = "".join(f"  {name} {value:.2f}" for name, value in shown.items() if value is not None)
        say(f"confession, {stage} step {step}/{steps}{measures}  {seconds:.0f} s")
