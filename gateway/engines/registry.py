"""The engines by name."""

from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack

from rolltap.core.errors import RolltapError, describe, require_extra
from rolltap.core.plugins import load_plugin
from rolltap.gateway.engines.base import Engine, HostedEngine
from rolltap.gateway.engines.remote.base import OutsideEngine
from rolltap.gateway.engines.remote.llamacpp import LlamaCppEngine
from rolltap.gateway.engines.remote.pool import Pool
from rolltap.gateway.engines.remote.sglang import SglangEngine
from rolltap.gateway.engines.remote.vllm import VllmEngine
from rolltap.gateway.engines.tinker.limits import TINKER
from rolltap.gateway.engines.tinker.weights import require_local
from rolltap.gateway.settings import EngineSettings, ModelSettings
from rolltap.gateway.tokens.codec import Codec
from rolltap.gateway.tokens.model_files import ModelFiles
from rolltap.gateway.tokens.tokenizer import load_tokenizer

EMBEDDED_WINDOW = 32_768  # unless the settings ask for more: its cache holds at least one whole window
HOSTED = "litellm"

Opener = Callable[[EngineSettings, ModelSettings, ModelFiles], Awaitable[Engine]]


async def _embedded(engine: EngineSettings, model: ModelSettings, files: ModelFiles) -> Engine:
    if engine.url:
        raise RolltapError("engine.url is set, but engine.kind is embedded. Name the server's kind, such as vllm.")
    require_local(model.adapter)
    require_extra("embedded", "torch", "transformers", "peft", "llguidance")
    from rolltap.gateway.engines.embedded.engine import EmbeddedEngine
    from rolltap.gateway.engines.embedded.models import load_model

    try:
        # On a thread that then ends. OpenMP keeps a pool for each thread that used it, and slows down with two.
        with ThreadPoolExecutor(1) as loader:
            loaded = loader.submit(load_model, model.name, model.device, model.dtype).result()
    except Exception as error:
        raise RolltapError(f"cannot load model {model.name!r}: {describe(error)[:400]}") from error
    window = model.context_window or min(files.context_window or EMBEDDED_WINDOW, EMBEDDED_WINDOW)
    return EmbeddedEngine(loaded, window, codec=Codec(files, model.family), cache_gb=engine.cache_gb)


def _outside(client: Callable[[str, ModelFiles], OutsideEngine]) -> Opener:
    async def open_servers(engine: EngineSettings, model: ModelSettings, files: ModelFiles) -> Engine:
        if not engine.url:
            raise RolltapError(f"the {engine.kind} engine needs its server's address: --engine URL")
        require_local(model.adapter)
        async with AsyncExitStack() as unless_all_answer:
            servers = [client(url, files) for url in engine.url]
            for server in servers:
                unless_all_answer.push_async_callback(server.close)
            for server in servers:
                await server.connect(model.name, model.context_window)
            unless_all_answer.pop_all()
        return Pool(servers) if len(servers) > 1 else servers[0]

    return open_servers


async def _tinker(engine: EngineSettings, model: ModelSettings, files: ModelFiles) -> Engine:
    require_extra("tinker", "tinker")
    from rolltap.gateway.engines.tinker.engine import TinkerEngine

    return await TinkerEngine.open(engine, model, files)


ENGINES: dict[str, Opener] = {
    "embedded": _embedded,
    "vllm": _outside(lambda url, _: VllmEngine(url)),
    "sglang": _outside(lambda url, _: SglangEngine(url)),
    "llamacpp": _outside(lambda url, files: LlamaCppEngine(url, load_tokenizer(files.tokenizer))),
    TINKER: _tinker,
}


def is_hosted(kind: str) -> bool:
    return kind == HOSTED


async def open_hosted(engine: EngineSettings, model: ModelSettings, api_key: str | None = None) -> HostedEngine:
    """Open a model through LiteLLM. With no `api_key`, that reads the provider's usual variable."""
    if len(engine.url) > 1:
        raise RolltapError(f"the {HOSTED} engine takes one address at most")
    if model.adapter or model.head:
        raise RolltapError("a hosted model cannot load an adapter")
    require_extra("hosted", "litellm")
    from rolltap.gateway.engines.litellm import LiteLlmEngine  # it takes seconds, and 200 MB

    return LiteLlmEngine(model.name, next(iter(engine.url), None), model.context_window, api_key)


def engine_opener(kind: str) -> Opener:
    if ":" in kind:
        opener: Opener = load_plugin(kind, "engine.kind")
        return opener
    if is_hosted(kind):
        raise RolltapError(f"engine.kind: {kind} gives no token ids, so it can serve and record, but not train")
    if kind not in ENGINES:
        raise RolltapError(f"engine.kind: {kind!r} is not one of {', '.join(ENGINES)}, {HOSTED}, or file.py:name")
    return ENGINES[kind]
