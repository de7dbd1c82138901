"""The two kinds of weights that an engine is given: a LoRA adapter, or a whole checkpoint."""

import os
from pathlib import Path
from typing import Literal, Protocol, runtime_checkable

from rolltap.gateway.engines.base import Engine, EngineError

WeightsKind = Literal["adapter", "checkpoint"]


@runtime_checkable
class TakesCheckpoints(Protocol):
    async def load_checkpoint(self, path: Path, version: int) -> None:
        """Sample later calls from this model, which has the served one's shape. Calls in flight finish first."""


def kind_of(folder: Path) -> WeightsKind | None:
    """Tell by their files what PEFT and transformers have saved. None if it is neither."""
    if os.path.isfile(folder / "adapter_config.json"):
        return "adapter"
    return "checkpoint" if os.path.isfile(folder / "config.json") else None


def shares_weights(engine: Engine) -> bool:
    """Whether a checkpoint would also reach other engines, as on one server. It says so by an attribute."""
    return getattr(engine, "shares_weights", False)


async def load_weights(engine: Engine, kind: WeightsKind, folder: Path, version: int) -> None:
    if kind == "adapter":
        await engine.load_adapter(folder, version)
    elif isinstance(engine, TakesCheckpoints):
        await engine.load_checkpoint(folder, version)
    else:
        raise EngineError(f"{engine} cannot load a whole checkpoint. Use the embedded engine or vLLM.")
