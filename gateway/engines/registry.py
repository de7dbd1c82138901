"""The engines by name."""

from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor

from rolltap.gateway.engines.base import Engine, HostedEngine
from rolltap.gateway.engines.vllm import VllmEngine
from rolltap.gateway.settings import EngineSettings, ModelSettings
from rolltap.gateway.tokens.model_files import ModelFiles
from rolltap.traces.errors import RolltapError, describe, require_extra
from rolltap.traces.plugins import load_plugin

EMBEDDED_WINDOW = 32_768  # unless the settings ask for more: its cache holds at least one whole window
HOSTED = "litellm"

Opener = Callable[[EngineSettings, ModelSettings, ModelFiles], Awaitable[Engine]]


async def _embedded(engine: EngineSettings, model: ModelSettings, files: ModelFiles) -> Engine:
    if engine.url:
        raise RolltapError("engine.url is set, but engine.kind is embedded. Name the server's kind, such as vllm.")
    require_extra("embedded", "torch", "transformers", "peft")
    from rolltap.gateway.engines.embedded.engine import EmbeddedEngine
    from rolltap.gateway.engines.embedded.models import load_model

    try:
        # On a thread that then ends. OpenMP keeps a pool for each thread that used it, and slows down with two.
        with ThreadPoolExecutor(1) as loader:
            loaded = loader.submit(load_model, model.name, model.device, model.dtype).result()
    except Exception as error:
        raise RolltapError(f"cannot load model {model.name!r}: {describe(error)[:400]}") from error
    return EmbeddedEngine(loaded, model.context_window or min(files.context_window or EMBEDDED_WINDOW, EMBEDDED_WINDOW))


async def _vllm(engine: EngineSettings, model: ModelSettings, _: ModelFiles) -> Engine:
    if not engine.url:
        raise RolltapError("the vllm engine needs its server's address: --engine URL")
    client = VllmEngine(engine.url[0])
    try:
        await client.connect(model.name, model.context_window)
    except BaseException:
        await client.close()
        raise
    return client


ENGINES: dict[str, Opener] = {"embedded": _embedded, "vllm": _vllm}


def is_hosted(kind: str) -> bool:
    return kind == HOSTED


async def open_hosted(engine: EngineSettings, model: ModelSettings) -> HostedEngine:
    if len(engine.url) > 1:
        raise RolltapError(f"the {HOSTED} engine takes one address at most")
    if model.adapter:
        raise RolltapError("a hosted model cannot load an adapter")
    require_extra("hosted", "litellm")
    from rolltap.gateway.engines.litellm import LiteLlmEngine  # it takes seconds, and 200 MB

    return LiteLlmEngine(model.name, next(iter(engine.url), None), model.context_window)


def engine_opener(kind: str) -> Opener:
    if ":" in kind:
        opener: Opener = load_plugin(kind, "engine.kind")
        return opener
    if is_hosted(kind):
        raise RolltapError(f"engine.kind: {kind} gives no token ids, so it can serve and record, but not train")
    if kind not in ENGINES:
        raise RolltapError(f"engine.kind: {kind!r} is not one of {', '.join(ENGINES)}, {HOSTED}, or file.py:name")
    return ENGINES[kind]
