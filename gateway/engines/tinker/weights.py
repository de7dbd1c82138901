"""An adapter whose weights stay on a Tinker server. Its folder holds only their address."""

from pathlib import Path
from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from rolltap.core.disk import atomic_write
from rolltap.core.errors import RolltapError

ADAPTER_FILE = "adapter_config.json"  # as in PEFT, since that is how the gateway knows an adapter's folder


class RemoteWeights(Struct, frozen=True):
    model: str
    path: Annotated[str, Meta(pattern=r"^tinker://[^/]+/(weights|sampler_weights)/.+")]

    @property
    def is_for_sampling(self) -> bool:
        """Otherwise it is a training state, which a server can train further but cannot sample from."""
        return self.path.split("/")[3] == "sampler_weights"


class _AdapterFile(Struct):
    tinker: RemoteWeights | None = None


def write_weights(folder: Path, weights: RemoteWeights) -> None:
    with atomic_write(folder / ADAPTER_FILE) as partial:
        partial.write_bytes(msgspec.json.format(msgspec.json.encode(_AdapterFile(weights))))


def find_weights(folder: Path) -> RemoteWeights | None:
    """Read where an adapter's weights are. None if they are in the folder itself."""
    try:
        return msgspec.json.decode((folder / ADAPTER_FILE).read_bytes(), type=_AdapterFile).tinker
    except (OSError, msgspec.DecodeError) as error:
        raise RolltapError(f"cannot read {folder / ADAPTER_FILE}: {error}") from error


def read_weights(folder: Path, model: str) -> RemoteWeights:
    weights = find_weights(folder)
    if weights is None:
        raise RolltapError(
            f"{folder} is a local adapter, and the Tinker API cannot upload one. "
            "Name the adapter of a run with train.backend = tinker, or use another engine."
        )
    if weights.model != model:
        raise RolltapError(f"{folder} is an adapter for {weights.model}, not for {model}")
    return weights


def require_local(adapter: Path | None) -> None:
    weights = find_weights(adapter) if adapter else None
    if weights:
        raise RolltapError(
            f"{adapter} holds no weights: they are on a Tinker server, at {weights.path}. "
            "Use engine.kind = tinker, or download them as the run's report.json says."
        )
