"""Continuous batching: calls join and leave between forward passes, which run on one worker thread."""

import asyncio
import random
from collections.abc import AsyncGenerator, Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Literal

import peft
import torch

from rolltap.core.cancellation import shielded
from rolltap.core.errors import RolltapError, describe
from rolltap.gateway.engines.base import EngineError, Generation, Tokens
from rolltap.gateway.engines.embedded.attention import avoid_cudnn_attention
from rolltap.gateway.engines.embedded.cpu.decoder import can_fuse
from rolltap.gateway.engines.embedded.delta_net import delta_layers
from rolltap.gateway.engines.embedded.hybrid import HybridRunner
from rolltap.gateway.engines.embedded.masks import GrammarError, Grammars, Matcher, masked, only_token
from rolltap.gateway.engines.embedded.models import load_text_model, supports_tree_mask
from rolltap.gateway.engines.embedded.runners import (
    Decoding,
    FusedRunner,
    PlainRunner,
    Runner,
    TreeRunner,
    default_cache_bytes,
)
from rolltap.gateway.engines.embedded.sampler import adjusted, sample
from rolltap.gateway.tokens.codec import Codec
from rolltap.gateway.types import RequestError
from rolltap.traces.types import ADJUSTMENTS

MAX_BATCH = 256
_WORKER = ThreadPoolExecutor(1, "engine")  # for the head too: OpenMP keeps a pool for each thread, and two are slow
_COMPILER = ThreadPoolExecutor(1, "grammars")


@dataclass(eq=False)
class _Job:
    generation: Generation
    sequence: Decoding
    random: random.Random
    matcher: Matcher | None = None
    mask: bytes | None = None  # for the next token
    logprobs: list[float] = field(default_factory=list)  # of the last tokens of `sequence`, which are not yet sent
    finish: Literal["stop", "length"] | None = None
    output: asyncio.Queue[Tokens | EngineError] = field(default_factory=asyncio.Queue)

    def add(self, token: int, logprob: float) -> None:
        self.sequence.ids.append(token)
        self.logprobs.append(logprob)
        if token in self.generation.stop_ids:
            self.finish = "stop"
        elif len(self.sequence.ids) - len(self.generation.prompt_ids) >= self.generation.max_tokens:
            self.finish = "length"
        elif self.matcher:
            self.matcher.advance(token)

    def add_forced(self) -> None:
        """Add tokens for as long as the grammar allows only one. They need no logits, so they share a pass."""
        while self.matcher and not self.finish:
            self.mask = self.matcher.mask()
            token = only_token(self.mask)
            if token is None:
                return
            self.add(token, 0.0)

    def take(self, version: int) -> Tokens:
        logprobs, self.logprobs = self.logprobs, []
        return Tokens(self.sequence.ids[-len(logprobs) :], logprobs, version, self.finish)


def _runner_for(model: Any, context_window: int, cache_gb: float | None) -> Runner:
    if not supports_tree_mask(model.config):
        return PlainRunner()
    cache_bytes = int(cache_gb * 2**30) if cache_gb else default_cache_bytes(model)
    runner: type[TreeRunner] = TreeRunner
    if delta_layers(model):
        runner = HybridRunner
    elif can_fuse(model):
        runner = FusedRunner
    try:
        return runner(model, context_window, cache_bytes)
    except torch.OutOfMemoryError as error:
        raise RolltapError(
            f"the embedded engine's cache does not fit on {model.device}. It takes {cache_bytes / 2**30:.1f} GiB, or "
            f"{context_window:,} tokens if that is more. Lower engine.cache_gb or model.context_window."
        ) from error


class EmbeddedEngine:
    follows_schemas = False
    adjustments = ADJUSTMENTS

    def __init__(
        self,
        model: Any,
        context_window: int,
        runner: Runner | None = None,
        codec: Codec | None = None,
        cache_gb: float | None = None,
    ) -> None:
        """With the model's `codec`, it follows grammars."""
        avoid_cudnn_attention()
        self.context_window = context_window
        self.follows_grammars = codec is not None
        self._grammars = Grammars(codec, model.get_output_embeddings().out_features) if codec else None
        self._model = model
        self._merges = model.dtype == torch.float32  # faster, but fewer bits would round a small adapter away
        self._runner = runner or _runner_for(model, context_window, cache_gb)
        self._jobs: list[_Job] = []
        self._driver: asyncio.Task[None] | None = None
        self._version = 0
        self._gate = asyncio.Lock()  # held while weights change; new calls wait at it

    async def generate(self, generation: Generation) -> AsyncGenerator[Tokens, None]:
        job = _Job(generation, Decoding(list(generation.prompt_ids)), random.Random(generation.seed))
        if generation.grammar:
            await asyncio.get_running_loop().run_in_executor(_COMPILER, self._constrain, job, generation.grammar)
        if job.finish:
            yield job.take(self._version)
            return
        async with self._gate:
            self._jobs.append(job)
            if self._driver is None or self._driver.done():
                self._driver = asyncio.create_task(self._drive())
        try:
            while True:
                tokens = await job.output.get()
                if isinstance(tokens, EngineError):
                    raise tokens
                yield tokens
                if tokens.finish:
                    return
        finally:
            self._remove(job)

    async def load_adapter(self, path: Path, version: int) -> None:
        """Other engines in this process keep sampling meanwhile: it loads on a thread of its own, which then ends."""
        loader = ThreadPoolExecutor(1, "adapter")
        try:
            await self._change_weights(loader, partial(self._load, path, version))
        finally:
            loader.shutdown(wait=False)

    async def load_checkpoint(self, path: Path, version: int) -> None:
        await self._change_weights(_WORKER, partial(self._load_checkpoint, path, version))

    async def _change_weights(self, thread: ThreadPoolExecutor, load: Callable[[], None]) -> None:
        async with self._gate:
            if self._driver:
                await asyncio.shield(self._driver)  # calls in flight finish on the old weights
            await shielded(asyncio.get_running_loop().run_in_executor(thread, load))  # no call may meet it half done

    async def healthy(self) -> bool:
        return True

    async def close(self) -> None:
        self._fail(EngineError("the engine is shutting down"))
        if self._driver:
            await self._driver

    def _constrain(self, job: _Job, grammar: str) -> None:
        assert self._grammars
        try:
            job.matcher = self._grammars.matcher(grammar)
            job.add_forced()
        except GrammarError as error:
            raise RequestError("invalid", f"the engine cannot follow this JSON Schema: {error}") from error

    async def _drive(self) -> None:
        while self._jobs:
            try:
                results = await asyncio.get_running_loop().run_in_executor(_WORKER, self._step, self._jobs[:MAX_BATCH])
            except Exception as error:
                self._fail(EngineError(f"the embedded engine failed: {describe(error)}"))
                await asyncio.get_running_loop().run_in_executor(_WORKER, self._runner.reset)
                continue
            for job, tokens in results:
                job.output.put_nowait(tokens)
                if isinstance(tokens, EngineError) or tokens.finish:
                    self._remove(job)

    def _remove(self, job: _Job) -> None:
        if job in self._jobs:
            self._jobs.remove(job)

    def _fail(self, error: EngineError) -> None:
        for job in self._jobs:
            job.output.put_nowait(error)
        self._jobs.clear()

    @torch.inference_mode()
    def _step(self, jobs: list[_Job]) -> list[tuple[_Job, Tokens | EngineError]]:
        job_of = {job.sequence: job for job in jobs}
        sequences, logits = self._runner.step(self._model, list(job_of))
        ready = [job_of[sequence] for sequence in sequences]
        logits = masked(logits, [job.mask for job in ready])
        ids, logprobs = sample(
            adjusted(logits, [job.generation for job in ready], [job.sequence.ids for job in ready]),
            [job.generation.temperature for job in ready],
            [job.generation.top_p for job in ready],
            [job.random.random() for job in ready],
        )
        results: list[tuple[_Job, Tokens | EngineError]] = []
        for job, token, logprob in zip(ready, ids, logprobs, strict=True):
            try:
                job.add(token, logprob)
                job.add_forced()
                results.append((job, job.take(self._version)))
            except GrammarError as error:
                results.append((job, EngineError(f"the reply's grammar failed: {error}")))
        return results

    def _load_checkpoint(self, path: Path, version: int) -> None:
        if isinstance(self._model, peft.PeftModel):
            raise EngineError(
                "this engine serves an adapter, so it cannot take a whole checkpoint. Start it with none."
            )
        try:
            weights = load_text_model(str(path), self._model.dtype).state_dict()
        except Exception as error:
            raise EngineError(f"cannot load the checkpoint in {path}: {describe(error)[:400]}") from error
        shapes = {name: weight.shape for name, weight in self._model.state_dict().items()}
        if shapes != {name: weight.shape for name, weight in weights.items()}:  # else only a part would be copied
            raise EngineError(f"{path} is a checkpoint of another model than the one that is served")
        self._runner.reset()
        self._model.load_state_dict(weights)
        self._version = version

    def _load(self, path: Path, version: int) -> None:
        self._runner.reset()
        # The new adapter loads beside the old one, which keeps serving if that fails.
        name = f"adapter_{random.getrandbits(48):x}"
        try:
            if isinstance(self._model, peft.PeftModel):
                previous = self._model.active_adapter
                if self._merges:
                    self._model.unmerge_adapter()
                self._model.load_adapter(str(path), name, strict_adapter_check="error")
                self._model.set_adapter(name, inference_mode=True)
                self._model.delete_adapter(previous)
            else:
                self._model = peft.PeftModel.from_pretrained(self._model, str(path), name, strict_adapter_check="error")
        except Exception as error:
            raise EngineError(f"cannot load the adapter in {path}: {describe(error)[:400]}") from error
        finally:
            if self._merges and isinstance(self._model, peft.PeftModel):
                self._model.merge_adapter()
        self._model.eval()
        self._version = version
        if isinstance(self._runner, FusedRunner):
            self._runner.take_weights(self._model)  # now, or the first call would hold up every engine
