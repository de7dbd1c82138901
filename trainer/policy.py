"""The policy's two sides: the backend that trains it, and the engine that samples from it."""

import gc
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import torch

from rolltap.core.errors import RolltapError, describe
from rolltap.core.terminal import say
from rolltap.gateway.settings import EngineSettings
from rolltap.orchestrator.background import Background
from rolltap.orchestrator.collector import collector
from rolltap.orchestrator.config import Config
from rolltap.orchestrator.machine.memory import require_embedded_fits
from rolltap.orchestrator.run import Run
from rolltap.traces.types import Trace
from rolltap.trainer.adapter_trial import WEIGHTS, adapter_trial
from rolltap.trainer.advantages import build_batch
from rolltap.trainer.algorithms import PPO_CLIP
from rolltap.trainer.backends.base import Backend, OpenBackend, RemoteBackend
from rolltap.trainer.checkpoints import OPTIMISER, Checkpoints

MAX_GAP = 0.1  # bfloat16 kernels differ by a few hundredths; beyond this, the engine has another distribution


class Policy:
    def __init__(self, run: Run, checkpoints: Checkpoints, background: Background, open_backend: OpenBackend) -> None:
        """Start the engine and open the backend.

        An outside engine must pass a trial step. If the vLLM that we started does not, the embedded engine stands in,
        provided that it can carry the run.
        """
        self._run = run
        self._checkpoints = checkpoints
        self._background = background
        self._open_backend = open_backend
        self._backend: Backend | None = None
        self.engine = run.config.engine
        self.fallback: str | None = None  # why the embedded engine stands in
        try:
            self._connect()
            if self.engine.kind != "embedded" and run.tasks["train"]:
                self._try_episodes()
            if self.collector.engine.url and not isinstance(self._backend, RemoteBackend):
                self._try_adapters()
            return
        except (RolltapError, torch.OutOfMemoryError) as error:
            is_our_vllm = self.engine.kind == "vllm" and not self.engine.url
            if not is_our_vllm or run.config.cluster.gateway_workers > 1:  # they could not share the embedded engine
                raise
            self.engine = EngineSettings(cache_gb=self.engine.cache_gb)
            self.fallback = describe(error)[:800]
        require_embedded_fits(run.config, self.fallback)
        say(f"falling back to the embedded engine: {self.fallback}")
        background.close_services()
        self.release()  # the trainer's memory goes to the embedded engine
        self._connect()

    @property
    def backend(self) -> Backend:
        assert self._backend, "it has been released"
        return self._backend

    def reopen(self, config: Config, checkpoint: Path | None) -> None:
        """Replace the backend with a new one, which has its own optimiser and learning-rate schedule."""
        self.release()
        self._backend = self._open_backend(config, self._run.folder, checkpoint)

    def save(self, step: int) -> None:
        with self._checkpoints.writing(self._checkpoints.checkpoint(step)) as folder:
            self.backend.save(folder, optimiser=step > 0)

    def publish(self, step: int) -> None:
        """Make the engine sample from a saved step's weights."""
        gateway = self.collector.rollouts.gateway
        checkpoint = self._checkpoints.checkpoint(step)
        if isinstance(self._backend, RemoteBackend):
            checkpoint = self._backend.publishable(checkpoint)
        self._background.wait(gateway.publish(checkpoint, step))

    def record(self, step: int, metrics: Mapping[str, float]) -> None:
        self.backend.record(step, metrics)

    def logprob_gap(self, traces: Sequence[Trace]) -> float | None:
        """Measure how far the episodes' recorded log-probabilities are from these weights' own, on average."""
        batch = build_batch(traces)
        whole = replace(batch, trained=batch.trained + batch.metrics_only, metrics_only=[])
        return self.backend.rehearse(whole, PPO_CLIP).logprob_gap

    def release(self) -> None:
        """Free the backend's memory."""
        if self._backend:
            self._backend = None
            gc.collect()
            torch.cuda.empty_cache()

    @contextmanager
    def released(self) -> Iterator[None]:
        """Lend the backend's memory to other work, then open it again at the saved step."""
        self.release()
        yield
        self._open_saved_step()
        self.publish(self._checkpoints.state.step)  # which empties the engine's cache, so that work leaves no trace

    def _connect(self) -> None:
        # The engine starts first: vLLM measures the free memory once, as it starts.
        starting = self._background.services.enter_async_context(collector(self._run, self.engine))
        self.collector = self._background.wait(starting)
        self._open_saved_step()

    def _open_saved_step(self) -> None:
        step = self._checkpoints.state.step
        checkpoint = self._checkpoints.checkpoint(step) if step else None
        if checkpoint and not (checkpoint / OPTIMISER).is_dir():
            raise RolltapError(f"{checkpoint / OPTIMISER} is missing. Start again with --fresh.")
        self.reopen(self._run.config, checkpoint)
        if step == 0:
            self.save(0)
        if step > 0 or self.engine.kind != "embedded":
            self.publish(step)

    def _try_episodes(self) -> None:
        """Check on two tasks that the engine and the trainer agree on log-probabilities."""
        tasks = self._run.tasks["train"][:2]
        traces = self._background.wait(self.collector.sample(tasks, "trial", step=0))
        gap = self.logprob_gap(traces)
        if gap is None or not gap < MAX_GAP:  # NaN fails too
            raise RolltapError(
                f"in a trial step, the engine's log-probabilities were {gap} from the trainer's. "
                "It needs the same model, and vLLM needs --logprobs-mode processed_logprobs."
            )
        say(f"trial step passed, with a log-probability gap of {gap:.1e}")

    def _try_adapters(self) -> None:
        """Check that the server applies new weights, and leave the trainer and the engine as they were."""
        config = self._run.config
        saved = opened = self._checkpoints.checkpoint(self._checkpoints.state.step)
        if config.train.weights == "adapter" and not (saved / WEIGHTS).is_file():  # a user's backend has its own format
            say(f"warning: {saved} has no {WEIGHTS}, so nothing checks that the engine applies it")
            return

        def backend_at(adapter: Path) -> Backend:
            nonlocal opened
            if adapter != opened:
                self.reopen(config, adapter)
                opened = adapter
            return self.backend

        folder = saved.with_name("trial")
        with adapter_trial(self.collector.engine, config.model, saved, folder, self._background) as trial:
            measured = trial.run(backend_at)
        say(f"the engine applies new weights: the log-probability gap is {measured}")
        self._open_saved_step()
