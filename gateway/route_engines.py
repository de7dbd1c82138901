"""Open the engines behind a gateway's routes."""

import os
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack, closing

from msgspec import Struct

from rolltap.core.errors import RolltapError
from rolltap.gateway.calls import Gateway
from rolltap.gateway.engines.base import Engine
from rolltap.gateway.engines.registry import HOSTED, open_hosted
from rolltap.gateway.engines.remote.connection import Link
from rolltap.gateway.masking import read_variable
from rolltap.gateway.prompts.base import Source
from rolltap.gateway.prompts.hosted_source import HostedSource
from rolltap.gateway.prompts.token_source import SampledSource
from rolltap.gateway.routing import RouteModel
from rolltap.gateway.settings import EngineSettings, GatewaySettings, ModelSettings, RouteSettings, api_base

NO_KEY = "none"  # LiteLLM would otherwise send OPENAI_API_KEY to the route's address

OpenEngine = Callable[[], Awaitable[Engine]]


class _LlamaCppAdapter(Struct):
    path: str = ""
    scale: float = 1.0


async def open_routes(
    settings: GatewaySettings, gateway: Gateway, open_engine: OpenEngine | None, stack: AsyncExitStack
) -> dict[str, RouteModel]:
    """Open every route. `open_engine` opens the served model again, and is None if that is hosted."""
    routes = {}
    frozen: Source | None = None  # one engine serves all the frozen routes
    for name, route in settings.routes.items():
        try:
            if route.is_frozen:
                frozen = frozen or await _open_frozen(settings.engine, gateway, open_engine, stack)
                routes[name] = RouteModel(name, gateway.model, frozen, route)
            else:
                routes[name] = RouteModel(name, route.model or name, await _open_endpoint(name, route, stack), route)
        except RolltapError as error:
            raise RolltapError(f"routes.{name}: {error}") from error
    return routes


async def _open_frozen(
    settings: EngineSettings, gateway: Gateway, open_engine: OpenEngine | None, stack: AsyncExitStack
) -> Source:
    """Open a second engine on the served model, which is never given an adapter.

    On vLLM and SGLang it shares the servers, since each request names its adapter or none.
    """
    if not (open_engine and gateway.codec):
        return gateway.source  # a hosted model's weights are not ours to change
    if settings.kind == "llamacpp":
        for url in settings.url:
            await _require_no_global_adapter(url)
    engine = await open_engine()
    if engine is gateway.engine:
        raise RolltapError(f"{settings.kind} returned the policy's own engine again, so its weights are not frozen")
    stack.push_async_callback(engine.close)
    return SampledSource(gateway.codec, engine)


async def _require_no_global_adapter(url: str) -> None:
    with closing(Link("llama.cpp", url, os.environ.get("LLAMA_API_KEY"))) as link:
        adapters = await link.fetch("/lora-adapters", list[_LlamaCppAdapter])
    for adapter in adapters:
        if adapter.scale:
            raise RolltapError(
                f"{link.name} applies the adapter {adapter.path} to every call, so it has no untrained weights to "
                "serve. Give the route the url of a server that was started without --lora."
            )


async def _open_endpoint(name: str, route: RouteSettings, stack: AsyncExitStack) -> Source:
    key = read_variable(route.api_key_env, "api_key_env") if route.api_key_env else None
    model = route.model or name
    if route.url:
        model = f"openai/{model}"
        key = key or NO_KEY
    urls = (api_base(route.url),) if route.url else ()
    engine = await open_hosted(EngineSettings(kind=HOSTED, url=urls), ModelSettings(name=model), api_key=key)
    stack.push_async_callback(engine.close)
    return HostedSource(engine)
