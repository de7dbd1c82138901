"""Train any LLM agent without changing it. These names are the public Python API; each loads when first used."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rolltap.memory.api import Memory
    from rolltap.traces.api import Traces
    from rolltap.traces.errors import RolltapError
    from rolltap.trainer.service.client import RolloutClient
    from rolltap.verifiers.base import Attempt

__all__ = ["Attempt", "Memory", "RolloutClient", "RolltapError", "Traces"]

_HOMES = {
    "Attempt": "rolltap.verifiers.base",
    "Memory": "rolltap.memory.api",
    "RolloutClient": "rolltap.trainer.service.client",
    "RolltapError": "rolltap.traces.errors",
    "Traces": "rolltap.traces.api",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'rolltap' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
