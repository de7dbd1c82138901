"""What a run holds on a Tinker server: one loaded model, and the checkpoints that its folders name."""

import secrets
from collections.abc import Awaitable
from pathlib import Path
from typing import TypeVar

import msgspec
import tinker
from msgspec import Struct

from rolltap.core.disk import atomic_write
from rolltap.core.errors import RolltapError
from rolltap.core.terminal import warn
from rolltap.gateway.engines.base import EngineError
from rolltap.gateway.engines.tinker.server import Server
from rolltap.gateway.engines.tinker.weights import ADAPTER_FILE, RemoteWeights, find_weights
from rolltap.orchestrator.background import Background
from rolltap.orchestrator.config import Config

T = TypeVar("T")


class Holdings(Struct):
    """It is kept on disk, so that a resumed run can free what a killed one left."""

    model_id: str | None = None
    saved: list[str] = []  # the paths of the checkpoints that this run made


class Session:
    def __init__(self, config: Config, folder: Path, background: Background) -> None:
        self._config = config
        self._folder = folder
        self._background = background
        self._file = folder / "checkpoints" / "tinker.json"
        self._holdings = self._read_holdings()
        self.server = background.wait(Server.connect(config.engine, config.model.name))
        background.services.push_async_callback(self._close)

    def wait(self, purpose: str, work: Awaitable[T]) -> T:
        return self._background.wait(self.server.wait(purpose, work))

    def load(self, state: str | None, with_optimiser: bool = False) -> tinker.TrainingClient:
        """Make a model from a saved state, or with a new adapter. It takes the place of the run's earlier one."""
        if self._holdings.model_id:
            self._background.wait(self.server.unload(self._holdings.model_id))
        config, service = self._config, self.server.service
        if state is None:
            loading = service.create_lora_training_client_async(
                config.model.name, config.train.lora_rank, seed=config.seed, train_unembed=False
            )
        elif with_optimiser:
            loading = service.create_training_client_from_state_with_optimizer_async(state)
        else:
            loading = service.create_training_client_from_state_async(state)
        trainer = self.wait(f"load {state}" if state else "create an adapter", loading)
        self._holdings.model_id = trainer.model_id
        self._write_holdings()
        return trainer

    def save_state(self, trainer: tinker.TrainingClient, label: str) -> RemoteWeights:
        saving = trainer.save_state(_unique(label))
        return self._hold(self.wait("save a checkpoint", saving.result_async()).path)

    def save_for_sampling(self, trainer: tinker.TrainingClient, label: str) -> RemoteWeights:
        name = _unique(label)
        saving = trainer.save_weights_for_sampler(name)
        path = self.wait("save weights for sampling", saving.result_async()).path
        if self.server.is_skyrl:  # it leaves the kind out of the path, and the SDK then cannot read it
            path = f"tinker://{trainer.model_id}/sampler_weights/{name}"
        return self._hold(path)

    def prune(self) -> None:
        """Delete the run's checkpoints that none of its folders names any more. Hosted Tinker charges for storage."""
        files = [*self._folder.glob(f"checkpoints/*/{ADAPTER_FILE}"), *self._folder.glob(f"adapter/{ADAPTER_FILE}")]
        named = [find_weights(file.parent) for file in files]
        needed = {weights.path for weights in named if weights}
        storage = self.server.service.create_rest_client()
        for path in [path for path in self._holdings.saved if path not in needed]:
            try:
                self.wait(f"delete {path}", storage.delete_checkpoint_from_tinker_path_async(path))
            except EngineError as error:
                warn(str(error))
            self._holdings.saved.remove(path)
        self._write_holdings()

    def _hold(self, path: str) -> RemoteWeights:
        self._holdings.saved.append(path)
        self._write_holdings()
        return RemoteWeights(self._config.model.name, path)

    def _read_holdings(self) -> Holdings:
        if not self._file.exists():
            return Holdings()
        try:
            return msgspec.json.decode(self._file.read_bytes(), type=Holdings)
        except msgspec.DecodeError as error:
            raise RolltapError(f"{self._file} is damaged ({error}). Delete it, and resume.") from error

    def _write_holdings(self) -> None:
        self._file.parent.mkdir(exist_ok=True)
        with atomic_write(self._file) as partial:
            partial.write_bytes(msgspec.json.encode(self._holdings))

    async def _close(self) -> None:
        if self._holdings.model_id:
            await self.server.unload(self._holdings.model_id)
        await self.server.close()


def _unique(label: str) -> str:
    """A step that was never committed is saved again, and a server refuses a name that it has."""
    return f"{label}-{secrets.token_hex(4)}"
