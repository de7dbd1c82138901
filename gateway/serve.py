"""Put a gateway together, and run it until told to stop."""

import asyncio
import signal
import socket
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager

from aiohttp import web

from rolltap.gateway.calls import Gateway
from rolltap.gateway.engines.registry import engine_opener
from rolltap.gateway.episodes import Episodes
from rolltap.gateway.server import build_app, is_loopback
from rolltap.gateway.settings import GatewaySettings
from rolltap.gateway.tokens.codec import Codec
from rolltap.gateway.tokens.model_files import read_model_files
from rolltap.traces.errors import RolltapError

SHUTDOWN_SECONDS = 10  # for calls in flight to finish


@asynccontextmanager
async def listening(gateway: Gateway, listener: socket.socket, admin_key: str | None) -> AsyncIterator[str]:
    """Serve on a bound socket. Gives the URL."""
    runner = web.AppRunner(
        build_app(gateway, admin_key), handler_cancellation=True, access_log=None, shutdown_timeout=SHUTDOWN_SECONDS
    )
    await runner.setup()
    try:
        await web.SockSite(runner, listener, backlog=2048).start()
        host, port = listener.getsockname()[:2]
        yield f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
    finally:
        await runner.cleanup()


async def serve(settings: GatewaySettings, ready: Callable[[str, Gateway], None]) -> None:
    """Runs until SIGINT or SIGTERM. All that can be wrong in the settings is found before the model loads."""
    if not settings.admin_key and not is_loopback(settings.host):
        raise RolltapError(f"{settings.host} is open to other machines, so set ROLLTAP_ADMIN_KEY first")
    open_engine = engine_opener(settings.engine.kind)
    async with AsyncExitStack() as stack:
        listener = stack.enter_context(_bound(settings.host, settings.port))
        files = read_model_files(settings.model.name)
        codec = Codec(files, settings.model.family)
        episodes = Episodes(settings.traces)
        stack.push_async_callback(episodes.close)
        engine = await open_engine(settings.engine, settings.model, files)
        stack.push_async_callback(engine.close)
        if settings.model.adapter:
            await engine.load_adapter(settings.model.adapter, 0)
        gateway = Gateway(settings.model.name, codec, engine, episodes)
        url = await stack.enter_async_context(listening(gateway, listener, settings.admin_key))
        stop = asyncio.Event()
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, stop.set)
        ready(url, gateway)
        await stop.wait()


def _bound(host: str, port: int) -> socket.socket:
    """Not yet listening, so that clients are refused, rather than kept waiting, while the model loads."""
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
    try:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind((host, port))
    except OSError as error:
        listener.close()
        raise RolltapError(f"cannot listen on {host}:{port}: {error.strerror}") from error
    return listener
