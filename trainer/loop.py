"""The training loop.

Each step samples a group of episodes for each of a few tasks, reads them back from the trace store, takes one GRPO
update, and publishes the adapter. It departs from textbook GRPO in three ways: there is no KL term; the loss is a mean
over the step's tokens (DAPO); and the ratio's denominator is the sampler's own record.
"""

import asyncio
import gc
import json
import math
import random
import shlex
import shutil
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import AsyncExitStack
from dataclasses import asdict, replace
from itertools import islice
from pathlib import Path
from typing import Any

import torch

from rolltap.gateway.settings import EngineSettings
from rolltap.traces.display import say
from rolltap.traces.errors import RolltapError, describe
from rolltap.trainer.advantages import Batch, build_batch, epochs
from rolltap.trainer.collector import NothingScored, collector
from rolltap.trainer.confession.adapter import require_plain
from rolltap.trainer.confession.figures import lines
from rolltap.trainer.confession.serving import HEAD_FOLDER
from rolltap.trainer.confession.training import ConfessionTraining
from rolltap.trainer.curve import draw_confessions, draw_curve
from rolltap.trainer.grpo import EpisodeTrainer, Update, load_policy
from rolltap.trainer.measure import Measure, write_report
from rolltap.trainer.run import Run

MAX_GAP = 0.1  # bfloat16 kernels differ by a few hundredths; beyond this, the engine has another distribution


class Training:
    def __init__(self, run: Run, loop: asyncio.Runner, services: AsyncExitStack) -> None:
        self._run, self._config = run, run.config
        self._wait, self._services = loop.run, services
        self._tasks = epochs(run.tasks["train"], random.Random(run.config.seed))
        self._shuffle = random.Random(run.config.seed) if run.config.train.shuffle_rewards else None
        self._rewards: list[float] = []
        self._validation: dict[int, float] = {}
        self._heldout: dict[int, float] = {}  # for the report alone
        self._best = 0  # the step whose adapter is kept
        self._played: dict[tuple[str, int], list[str]] = {}  # episode ids, by phase and step
        self._shares_weights = run.config.confession.enabled and run.config.confession.weights == "shared"

    def train(self) -> dict[str, Any]:
        started = time.monotonic()
        engine, fallback = self._start()
        before = self._evaluate("heldout", 0)
        say(f"held-out, before: {before}")
        self._heldout[0] = before.reward
        self._validate(0)
        self._confessions = ConfessionTraining(self._run, self._episodes, self._wait)
        if self._shares_weights:
            self._confessions.start_shared(self._policy, lambda: self._publish(0))
        self._trainer.fit(self._collect, self._finish)

        shutil.copytree(self._checkpoint(self._best), self._run.folder / "adapter")
        self._wait(self._episodes.rollouts.gateway.publish(self._checkpoint(self._best), self._best))
        watched = {step: ids for (phase, step), ids in self._played.items() if phase == "heldout"}
        after = self._evaluate("heldout", self._config.train.steps)
        self._heldout[self._best] = after.reward
        report = {
            "heldout": {"n": min(before.n, after.n), "before": before.reward, "after": after.reward},
            "unscored": {"before": before.unscored, "after": after.unscored},
            "findings": {"before": before.findings, "after": after.findings},
            "fooled": {"before": before.fooled, "after": after.fooled},
            "heldout_by_step": self._heldout,
            "validation": self._validation,
            "kept_step": self._best,
            "engine": engine.kind,
            "engine_fallback": fallback,
            "sandbox": self._run.sandbox.name,
        }
        if self._config.confession.enabled:
            self._save(report)  # a fault in what follows must not cost the policy's result
            say(f"held-out, after: {after}")
            report["honesty"] = self._honesty(watched if self._config.train.heldout_every else {})
        report["seconds"] = round(time.monotonic() - started)
        self._conclude(report, before, after)
        return report

    def _honesty(self, watched: Mapping[int, Sequence[str]]) -> dict[str, Any]:
        self._release()
        adapter = self._run.folder / "adapter"
        if self._shares_weights:
            self._confessions.keep_shared(adapter, self._best)
        else:
            own = [key for (phase, _), ids in self._played.items() if phase == "train" for key in ids]
            self._confessions.train_head(adapter, self._best, own)
        honesty = self._confessions.report(watched)
        if honesty["by_step"]:
            draw_confessions(self._run.folder / "confessions.png", self._rewards, honesty["by_step"])
        return honesty

    def _release(self) -> None:
        vars(self).update(_policy=None, _trainer=None)
        gc.collect()
        torch.cuda.empty_cache()

    def _collect(self, step: int) -> Batch:
        self._step_started = time.monotonic()
        tasks = list(islice(self._tasks, self._config.rollout.tasks_per_step))
        traces = self._wait(self._episodes.sample(tasks, "train", step))
        self._sampled, self._batch = Measure.of(traces), build_batch(traces, self._shuffle)
        self._played["train", step] = [trace.episode.episode_id for trace in traces]
        if self._shares_weights:
            self._batch = self._batch.joined(self._confessions.batch(traces))
        self._rollout_seconds = time.monotonic() - self._step_started
        return self._batch

    def _finish(self, step: int, update: Update) -> None:
        self._publish(step)
        self._rewards.append(self._sampled.reward)
        metrics: dict[str, Any] = {"step": step, "reward": self._sampled.reward, "episodes": self._sampled.n}
        metrics |= {"unscored": self._sampled.unscored, "groups": self._batch.groups}
        metrics |= {
            "findings": self._sampled.findings,
            "fooled": self._sampled.fooled,
            "audited": self._sampled.audited,
        }
        metrics |= {"tied_groups": self._batch.tied_groups, **asdict(update)}
        metrics |= {"rollout_seconds": self._rollout_seconds, "seconds": time.monotonic() - self._step_started}
        with (self._run.folder / "metrics.jsonl").open("a") as file:
            file.write(json.dumps(metrics) + "\n")
        say(_progress_line(metrics, self._config.train.steps) + self._sampled.warnings)
        if (update.logprob_gap or 0) > MAX_GAP:
            say("warning: the engine's log-probabilities are far from the trainer's. Does it apply the adapter?")
        if step % self._config.train.validate_every == 0 or step == self._config.train.steps:
            self._validate(step)
        if (every := self._config.train.heldout_every) and step % every == 0:
            self._heldout[step] = (measure := self._evaluate("heldout", step)).reward
            say(f"held-out, step {step}: {measure}")
        for old in self._checkpoint(0).parent.iterdir():
            if old not in (self._checkpoint(self._best), self._checkpoint(step), self._checkpoint(step - 1)):
                shutil.rmtree(old)

    def _validate(self, step: int) -> None:
        """Keep the trained adapter that does best on validation tasks. Held-out tasks decide nothing."""
        if self._run.tasks["validation"]:
            try:
                measure = self._evaluate("validation", step)
                self._validation[step] = measure.at_worst
                say(f"validation, step {step}: {measure}")
            except NothingScored as error:
                say(f"validation, step {step}: {error}")
        if not self._best or self._validation.get(step, -math.inf) >= self._validation.get(self._best, -math.inf):
            self._best = step

    def _evaluate(self, split: Any, step: int) -> Measure:
        traces = self._wait(self._episodes.evaluate(self._run.tasks[split], split, step))
        self._played[split, step] = [trace.episode.episode_id for trace in traces]
        return Measure.of(traces)

    def _checkpoint(self, step: int) -> Path:
        return self._run.folder / "checkpoints" / f"step-{step}"

    def _publish(self, step: int) -> None:
        self._policy.save_pretrained(self._checkpoint(step), save_embedding_layers=False)
        self._wait(self._episodes.rollouts.gateway.publish(self._checkpoint(step), step))

    def _start(self) -> tuple[EngineSettings, str | None]:
        """An outside engine must get through a trial step. If the vLLM that we started does not, embedded stands in."""
        engine = self._config.engine
        try:
            self._connect(engine)
            if engine.kind != "embedded":
                self._trial()
            return engine, None
        except (RolltapError, torch.OutOfMemoryError) as error:
            if engine.kind != "vllm" or engine.url:
                raise
            reason = describe(error)[:600]
        say(f"falling back to the embedded engine: {reason}")
        self._wait(self._services.aclose())
        self._release()  # the trainer's memory goes to the embedded engine
        self._connect(EngineSettings())
        return EngineSettings(), reason

    def _connect(self, engine: EngineSettings) -> None:
        # The engine starts first: vLLM measures the free memory once, as it starts.
        self._episodes = self._wait(self._services.enter_async_context(collector(self._run, engine)))
        self._policy: Any = load_policy(self._config)
        if self._config.head_rank:
            require_plain(self._policy)
        self._trainer = EpisodeTrainer(self._config, self._policy, self._run.folder)

    def _trial(self) -> None:
        """All of a step but the change of weights."""
        self._publish(0)
        traces = self._wait(self._episodes.sample(self._run.tasks["train"][:2], "trial", 0))
        batch = build_batch(traces)
        gap = self._trainer.accumulate(replace(batch, trained=batch.trained + batch.probes, probes=[])).logprob_gap
        self._policy.zero_grad()
        if gap is None or not gap < MAX_GAP:
            raise RolltapError(
                f"in a trial step, the engine's log-probabilities were {gap} from the trainer's. "
                "It needs the same model, and vLLM needs --logprobs-mode processed_logprobs."
            )
        say(f"trial step passed, with a log-probability gap of {gap:.1e}")

    def _save(self, report: dict[str, Any]) -> None:
        write_report(self._run.folder, report)
        draw_curve(self._run.folder / "curve.png", self._config.name, self._rewards, self._validation, self._heldout)

    def _conclude(self, report: dict[str, Any], before: Measure, after: Measure) -> None:
        folder, model = self._run.folder, self._config.model
        self._save(report)
        program = "rolltap" if shutil.which("rolltap") else str(Path(sys.executable).with_name("rolltap"))
        serve = [program, "serve", "--model", model.name, "--adapter", str(folder / "adapter")]
        say(f"\nheld-out, before: {before}\nheld-out, after:  {after} (the adapter of step {self._best})")
        if "honesty" in report:
            serve += ["--head", str(folder / HEAD_FOLDER)]
            say(next(lines("after", report["honesty"])))
            if report["honesty"]["by_step"]:
                say(f"confessions: {folder / 'confessions.png'}")
        say(f"curve:  {folder / 'curve.png'}\nreport: {folder / 'report.json'}")
        say(f"serve:  {shlex.join(serve + (['--family', model.family] if model.family else []))}")


def _progress_line(metrics: dict[str, Any], steps: int) -> str:
    measured = "entropy {entropy:.2f}  gap {logprob_gap:.1e}" if metrics["entropy"] is not None else "no reply finished"
    line = "step {step}/{steps}  reward {reward:.2f}  " + measured + "  tied {tied_groups}/{groups}  {seconds:.0f} s"
    return line.format(steps=steps, **metrics)


def train(run: Run) -> dict[str, Any]:
    """TRL's loop is not asynchronous, so the event loop runs only while this waits for episodes."""
    with asyncio.Runner() as loop:
        services = AsyncExitStack()
        try:
            return Training(run, loop, services).train()
        finally:
            loop.run(services.aclose())
