"""Put a gateway together, and run it until told to stop."""

import gc
import logging
import socket
import sys
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager, closing, suppress

from aiohttp import web
from aiohttp.http_exceptions import HttpProcessingError

from rolltap.core.errors import RolltapError
from rolltap.core.plugins import load_plugin
from rolltap.core.serving import stop_signal, yield_the_cores
from rolltap.gateway.calls import Gateway
from rolltap.gateway.confession.head import Head, read_card, reading_device
from rolltap.gateway.confession.sample import Honesty
from rolltap.gateway.engines.base import Engine
from rolltap.gateway.engines.registry import engine_opener, is_hosted, open_hosted
from rolltap.gateway.engines.remote.base import OutsideEngine
from rolltap.gateway.engines.remote.pool import Pool
from rolltap.gateway.engines.remote.sharing import SharingByFiles
from rolltap.gateway.episodes.cache import Episodes
from rolltap.gateway.http.app import build_app
from rolltap.gateway.http.auth import Access, is_episode_key, is_loopback
from rolltap.gateway.masking import Mask, read_variable
from rolltap.gateway.recall.hooks import MemoryHooks
from rolltap.gateway.route_engines import open_routes
from rolltap.gateway.settings import MAX_CALLS, GatewaySettings, UpstreamSettings
from rolltap.gateway.tokens.codec import Codec
from rolltap.gateway.tokens.model_files import read_model_files
from rolltap.gateway.versions.engine import VersionedEngine
from rolltap.gateway.workers.group import BACKLOG, Group, started
from rolltap.gateway.workers.worker import Worker
from rolltap.memory.store.file import MemoryFile
from rolltap.sandbox.open_files import raise_open_file_limit

SHUTDOWN_SECONDS = 10  # for calls in flight to finish


def _quotes_no_request(record: logging.LogRecord) -> bool:
    """aiohttp's parser quotes the line that it cannot read, which may hold a key. The client gets that error."""
    return not (record.exc_info and isinstance(record.exc_info[1], HttpProcessingError | web.RequestPayloadError))


@asynccontextmanager
async def listening(
    gateway: Gateway,
    listener: socket.socket,
    access: Access,
    max_calls: int = MAX_CALLS,
    honesty: Honesty | None = None,
    upstream: UpstreamSettings | None = None,
    private: socket.socket | None = None,
) -> AsyncIterator[str]:
    """Serve on a bound socket, and for other workers on the `private` one. Yields the URL."""
    log = logging.getLogger(__name__)
    log.addFilter(_quotes_no_request)
    runner = web.AppRunner(
        build_app(gateway, access, max_calls, honesty, upstream),
        handler_cancellation=True,
        access_log=None,
        logger=log,
        shutdown_timeout=SHUTDOWN_SECONDS / 2,  # aiohttp waits this long twice
    )
    await runner.setup()
    try:
        for own in filter(None, [private, listener]):
            await web.SockSite(runner, own, backlog=BACKLOG).start()
        yield url_of(listener)
    finally:
        await runner.cleanup()


async def serve(settings: GatewaySettings, ready: Callable[[str, Gateway], None], group: Group | None = None) -> None:
    """Serve until SIGINT or SIGTERM. All that can be wrong in the settings is found before the model loads.

    Without a `group` to join, this is the first worker, and starts any others.
    """
    access = Access(settings.admin_key, settings.score_key, settings.agent_key)
    if not access.calls_need_a_key and not is_loopback(settings.host):
        raise RolltapError(f"{settings.host} is open to other machines, so set ROLLTAP_ADMIN_KEY first")
    _require_api_keys(settings)
    with suppress(ValueError, OSError):  # a call holds two sockets, and the usual soft limit is 1,024
        raise_open_file_limit(at_most=sys.maxsize)
    async with AsyncExitStack() as stack:
        if not group:
            listener = stack.enter_context(bound(settings.host, settings.port))
            group = await stack.enter_async_context(started(settings, listener, stop_seconds=2 * SHUTDOWN_SECONDS))
        honesty = load_plugin(settings.honesty, "honesty") if settings.honesty else None
        memory_file = stack.enter_context(closing(MemoryFile(settings.memory))) if settings.memory else None
        gateway = await open_gateway(settings, stack, group.worker)
        if memory_file:
            _ = memory_file.models  # now, so that no call waits for them
            gateway.memory = MemoryHooks(memory_file, gateway.codec, gateway.source.context_window)
            stack.callback(gateway.memory.close)
        url = await stack.enter_async_context(
            listening(gateway, group.public, access, settings.max_calls, honesty, settings.upstream, group.private)
        )
        await group.wait_until_ready()
        gc.freeze()  # what start-up made stays, so the cycle collector need not look at it again
        if settings.yields_cores:
            yield_the_cores()
        stop = stop_signal()
        ready(url, gateway)
        await group.wait_for(stop)


def _require_api_keys(settings: GatewaySettings) -> None:
    for setting, variable in settings.key_variables.items():
        key = read_variable(variable, setting)
        if key in (settings.admin_key, settings.score_key, settings.agent_key) or is_episode_key(key):
            raise RolltapError(f"{setting}: {variable} holds one of rolltap's own keys, which no other API is sent")
        if not (key.isascii() and key.isprintable()):
            raise RolltapError(f"{setting}: {variable} holds a character that an HTTP header cannot carry")


async def open_gateway(settings: GatewaySettings, stack: AsyncExitStack, worker: Worker | None = None) -> Gateway:
    """Open the engines and the trace folder. `stack` closes them."""
    model = settings.model
    mask = Mask.from_environment(settings.secrets, keys=settings.key_variables.values())

    def episodes() -> Episodes:
        opened = Episodes(settings.traces, mask=mask, worker=worker)
        stack.push_async_callback(opened.close)
        return opened

    if is_hosted(settings.engine.kind):
        hosted = await open_hosted(settings.engine, model)
        stack.push_async_callback(hosted.close)
        gateway = Gateway(model.name, None, hosted, episodes())
        gateway.routes = await open_routes(settings, gateway, None, stack)
        return gateway
    open_engine = engine_opener(settings.engine.kind)
    files = read_model_files(model.name)
    codec = Codec(files, model.family)
    store = episodes()
    if model.head:
        read_card(model.head)  # to fail before the model loads

    async def open_again() -> Engine:
        engine = await open_engine(settings.engine, model, files)
        if worker and worker.has_peers:
            _share_adapters(engine, SharingByFiles(worker.folder))
        return engine

    engines = []
    for _ in range(settings.learning.engines if settings.learning else 1):
        engines.append(await open_again())
        stack.push_async_callback(engines[-1].close)
    engine = engines[0]
    if settings.learning:
        engine = VersionedEngine(engines, settings.learning)
        await stack.enter_async_context(engine.following())
    elif model.adapter:
        await engine.load_adapter(model.adapter, 0)
    gateway = Gateway(model.name, codec, engine, store)
    gateway.routes = await open_routes(settings, gateway, open_again, stack)
    gateway.head = Head(codec, open_again, reading_device(settings.engine.kind, model.device))
    stack.push_async_callback(gateway.head.close)
    if model.head:
        await gateway.head.load(model.head)
    return gateway


def _share_adapters(engine: Engine, sharing: SharingByFiles) -> None:
    for server in engine.engines if isinstance(engine, Pool) else [engine]:
        assert isinstance(server, OutsideEngine)  # the settings admit no other
        server.sharing = sharing


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def bound(host: str, port: int) -> socket.socket:
    """Bind a socket without listening, so that clients are refused, and not kept waiting, while the model loads."""
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
    try:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind((host, port))
    except OSError as error:
        listener.close()
        raise RolltapError(f"cannot listen on {host}:{port}: {error.strerror}") from error
    return listener
