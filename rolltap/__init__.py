"""Train any LLM agent without changing it. These names are the public Python API; each loads when first used."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rolltap.core.errors import RolltapError
    from rolltap.harness.agents.function import Episode
    from rolltap.memory.api import Memory
    from rolltap.orchestrator.service.client import RolloutClient
    from rolltap.traces.api import Traces
    from rolltap.trainer.advantages import Batch
    from rolltap.trainer.algorithms import GRPO, Algorithm, Loss
    from rolltap.trainer.api import evaluate, train
    from rolltap.trainer.backends.base import Backend, Update
    from rolltap.verifiers.base import Attempt

__all__ = [
    "GRPO",
    "Algorithm",
    "Attempt",
    "Backend",
    "Batch",
    "Episode",
    "Loss",
    "Memory",
    "RolloutClient",
    "RolltapError",
    "Traces",
    "Update",
    "evaluate",
    "train",
]

_HOMES = {
    "GRPO": "rolltap.trainer.algorithms",
    "Algorithm": "rolltap.trainer.algorithms",
    "Attempt": "rolltap.verifiers.base",
    "Backend": "rolltap.trainer.backends.base",
    "Batch": "rolltap.trainer.advantages",
    "Episode": "rolltap.harness.agents.function",
    "Loss": "rolltap.trainer.algorithms",
    "Memory": "rolltap.memory.api",
    "RolloutClient": "rolltap.orchestrator.service.client",
    "RolltapError": "rolltap.core.errors",
    "Traces": "rolltap.traces.api",
    "Update": "rolltap.trainer.backends.base",
    "evaluate": "rolltap.trainer.api",
    "train": "rolltap.trainer.api",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'rolltap' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
