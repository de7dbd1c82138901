"""What the Tinker engine cannot sample with.

SkyRL's log-probabilities come before temperature and top-p, and the API's trainer takes neither. So only the model's
own distribution, and its most likely token, can be recorded as they were sampled.
"""

from collections.abc import Mapping

from rolltap.core.errors import RolltapError
from rolltap.gateway.engines.tinker.weights import read_weights, require_local
from rolltap.gateway.settings import EngineSettings, ModelSettings, RouteSettings
from rolltap.gateway.types import RequestError

TINKER = "tinker"

_WHY = "since the Tinker API's log-probabilities would not be those of what was sampled"


def require_recordable(temperature: float, top_p: float, prefix: str = "") -> None:
    """`prefix` completes the names of the two settings."""
    if temperature not in (0, 1):
        raise RequestError("invalid", f"{prefix}temperature must be 0 or 1 on this engine, {_WHY}", "temperature")
    if temperature and top_p < 1:
        raise RequestError("invalid", f"{prefix}top_p must be 1 on this engine, {_WHY}", "top_p")


def require_samplable(
    engine: EngineSettings, model: ModelSettings, routes: Mapping[str, RouteSettings], temperatures: Mapping[str, float]
) -> None:
    """Refuse a run whose every call would fail. `temperatures` are by the prefix of each one's setting."""
    if engine.kind != TINKER:
        require_local(model.adapter)
        return
    if model.adapter:
        read_weights(model.adapter, model.name)
    try:
        for prefix, temperature in temperatures.items():
            require_recordable(temperature, 1, prefix)
        for name, route in routes.items():
            if route.is_frozen:
                temperature = 1 if route.temperature is None else route.temperature
                require_recordable(temperature, route.top_p or 1, f"routes.{name}.")
    except RequestError as error:
        raise RolltapError(str(error)) from error
