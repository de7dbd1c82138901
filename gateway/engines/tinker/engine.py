"""The engine that samples through the Tinker API. A reply comes whole: the API does not stream."""

from collections.abc import AsyncGenerator
from pathlib import Path
from typing import Self

import tinker

from rolltap.core.errors import RolltapError
from rolltap.gateway.engines.base import EngineError, Generation, Tokens
from rolltap.gateway.engines.remote.base import later_seed
from rolltap.gateway.engines.tinker.limits import require_recordable
from rolltap.gateway.engines.tinker.server import Server
from rolltap.gateway.engines.tinker.weights import read_weights
from rolltap.gateway.settings import EngineSettings, ModelSettings
from rolltap.gateway.tokens.model_files import ModelFiles


class TinkerEngine:
    follows_schemas = False

    def __init__(self, server: Server, model: str, context_window: int, sampler: tinker.SamplingClient) -> None:
        self.context_window = context_window
        self._server = server
        self._model = model
        self._sampler = sampler
        self._version = 0
        self._restored: list[str] = []  # the ids of the models that it has made on the server

    @classmethod
    async def open(cls, engine: EngineSettings, model: ModelSettings, files: ModelFiles) -> Self:
        server = await Server.connect(engine, model.name)
        try:
            windows = [server.context_window, model.context_window or files.context_window]
            window = min(filter(None, windows), default=None)
            if window is None:
                raise RolltapError(f"neither {server} nor {model.name} states a context window. Set one.")
            opening = server.service.create_sampling_client_async(base_model=model.name)
            return cls(server, model.name, window, await server.wait("open the model", opening))
        except BaseException:
            await server.close()
            raise

    async def generate(self, generation: Generation) -> AsyncGenerator[Tokens, None]:
        require_recordable(generation.temperature, generation.top_p)
        parameters = tinker.SamplingParams(
            max_tokens=generation.max_tokens,
            temperature=generation.temperature,
            stop=sorted(generation.stop_ids),
            seed=later_seed(generation.seed, 0),  # in 31 bits, which is all that SkyRL's JAX backend takes
        )
        prompt = tinker.ModelInput.from_ints(list(generation.prompt_ids))
        version = self._version
        response = await self._server.wait("sample", self._sampler.sample_async(prompt, 1, parameters))
        reply = response.sequences[0]

        ids = reply.tokens
        if not 0 < len(ids) <= generation.max_tokens:
            raise EngineError(f"{self._server} gave {len(ids)} ids, where the limit was {generation.max_tokens}")
        has_stopped = ids[-1] in generation.stop_ids
        if reply.stop_reason == "stop" and not has_stopped:
            raise EngineError(f"{self._server} ended a reply without the stop token that it sampled")
        yield Tokens(ids, reply.logprobs or [], version, "stop" if has_stopped else "length")

    async def load_adapter(self, path: Path, version: int) -> None:
        weights = read_weights(path, self._model)
        if weights.is_for_sampling:
            loading = self._server.service.create_sampling_client_async(model_path=weights.path)
        else:
            loading = self._restore(weights.path)
        self._sampler = await self._server.wait(f"load {weights.path}", loading)
        self._version = version

    async def healthy(self) -> bool:
        return await self._server.healthy()

    async def close(self) -> None:
        while self._restored:
            await self._server.unload(self._restored.pop())
        await self._server.close()

    async def _restore(self, state: str) -> tinker.SamplingClient:
        """Load a training state into a model of its own. SkyRL samples only the latest weights of a loaded model."""
        trainer = await self._server.service.create_training_client_from_state_async(state)
        self._restored.append(trainer.model_id)
        return await trainer.save_weights_and_get_sampling_client_async()
