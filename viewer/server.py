"""Serve the page and its data: on loopback, and by GET alone."""

import asyncio
import signal
import socket
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Any

import msgspec
from aiohttp import web

from rolltap.traces.dataset import Dataset
from rolltap.traces.errors import RolltapError, describe
from rolltap.traces.filters import CHOICES
from rolltap.viewer.runs import Run, find_runs
from rolltap.viewer.tokens import Tokenizers
from rolltap.viewer.views import NotFound, Query, Views

PAGE = Path(__file__).with_name("page")
OPEN_FOLDERS = 4  # whose catalogs stay in memory
VIEWS = {
    view.__name__: view
    for view in (Views.episodes, Views.suspects, Views.failures, Views.episode, Views.tokens, Views.splits, Views.group)
}

_HOSTS = ("127.0.0.1", "localhost", "::1")
_TYPES = {".html": "text/html", ".js": "text/javascript", ".css": "text/css", ".svg": "image/svg+xml"}
_HEADERS = {
    # The page sets a model's text as text. Were that ever to slip, no markup could be parsed, run or fetch anything.
    "Content-Security-Policy": "default-src 'self'; img-src 'self' data:; frame-ancestors 'none'; base-uri 'none'; "
    "form-action 'none'; require-trusted-types-for 'script'",
    "X-Content-Type-Options": "nosniff",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Cache-Control": "no-cache",
}


class Viewer:
    def __init__(self, roots: Sequence[Path], tokenizer: Path | None) -> None:
        if not find_runs(roots):
            raise RolltapError(f"{roots[0]} is not a trace folder or a run's, and holds none")
        self._roots = roots
        self._tokenizers = Tokenizers(tokenizer)
        self._open: dict[Path, Views] = {}  # least recently used first
        self._worker = ThreadPoolExecutor(1, "viewer")  # it alone touches those
        self._closing = False

    def app(self) -> web.Application:
        app = web.Application(middlewares=[_guarded])
        app.router.add_get("/api/runs", self._runs)
        app.router.add_get("/api/run", self._run)
        app.router.add_get("/api/{view}", self._view)
        app.router.add_get("/{name:[a-z.]*}", _file)
        return app

    def warm_up(self) -> None:
        """If there is but one run, start on its traces while the user is still opening the page."""
        if len(runs := find_runs(self._roots)) == 1:
            self._worker.submit(self._catch_up, next(iter(runs.values())), 0)

    async def close(self) -> None:
        self._closing = True
        await asyncio.to_thread(self._worker.shutdown, cancel_futures=True)
        for views in self._open.values():
            views.dataset.close()

    def _catch_up(self, folder: Path, seconds: float) -> None:
        """A little at a time, so that requests get their turn. One of those will meet any error again, and show it."""
        with suppress(RolltapError, OSError, RuntimeError):
            if self._views(folder).dataset.prepare(seconds=seconds) and not self._closing:
                self._worker.submit(self._catch_up, folder, 0.05)

    def _views(self, folder: Path) -> Views:
        self._open[folder] = (
            self._open.pop(folder) if folder in self._open else Views(Dataset(folder), self._tokenizers)
        )
        if len(self._open) > OPEN_FOLDERS:
            self._open.pop(next(iter(self._open))).dataset.close()
        return self._open[folder]

    def _folder(self, name: str | None) -> Path:
        if (folder := find_runs(self._roots).get(name or "")) is None:
            raise NotFound(f"there is no run {name}")
        return folder

    async def _runs(self, _: web.Request) -> web.Response:
        runs = [{"name": name, **Run(folder).headline()} for name, folder in find_runs(self._roots).items()]
        return _json({"runs": runs, "choices": CHOICES})

    async def _run(self, request: web.Request) -> web.Response:
        runs = {name: Run(self._folder(name)) for name in (request.query.get("run"), request.query.get("vs")) if name}
        shown = [
            {"name": name, "curves": run.curves(), "settings": run.settings(), **run.headline()}
            for name, run in runs.items()
        ]
        return _json({"runs": shown, "problems": [line for run in runs.values() for line in _lines(run.problems)]})

    async def _view(self, request: web.Request) -> web.Response:
        if not (view := VIEWS.get(request.match_info["view"])):
            raise web.HTTPNotFound
        folder = self._folder(request.query.get("run"))

        def answer(query: Query) -> web.Response:
            views = self._views(folder)
            return _json(view(views, query) | {"problems": _lines(views.dataset.problems)})

        return await asyncio.wrap_future(self._worker.submit(answer, request.query))


def _lines(problems: Mapping[Path, str]) -> list[str]:
    return sorted(f"{path}: {problem}".encode(errors="replace").decode() for path, problem in problems.items())


def _json(value: Any, status: int = 200) -> web.Response:
    return web.Response(body=msgspec.json.encode(value), status=status, content_type="application/json")


async def _file(request: web.Request) -> web.Response:
    path = PAGE / (request.match_info["name"] or "index.html")
    if path.suffix not in _TYPES or not path.is_file():
        raise web.HTTPNotFound
    return web.Response(body=path.read_bytes(), content_type=_TYPES[path.suffix], charset="utf-8")


@web.middleware
async def _guarded(
    request: web.Request, handler: Callable[[web.Request], Awaitable[web.StreamResponse]]
) -> web.StreamResponse:
    """Another site could point its own name at 127.0.0.1, and so read the traces through the user's browser."""
    host = request.host.lower()
    try:
        if (host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]) not in _HOSTS:
            raise web.HTTPForbidden(text="open the viewer as 127.0.0.1 or localhost")
        response = await handler(request)
    except (RolltapError, OSError) as error:
        text = describe(error).encode(errors="replace").decode()
        response = _json({"error": text}, 404 if isinstance(error, NotFound) else 400)
    response.headers.update(_HEADERS)
    return response


@asynccontextmanager
async def viewing(roots: Sequence[Path], port: int = 0, tokenizer: Path | None = None) -> AsyncIterator[str]:
    """Gives the URL."""
    viewer = Viewer(roots, tokenizer)
    try:
        listener = socket.create_server(("127.0.0.1", port))
    except OSError as error:
        raise RolltapError(f"cannot listen on 127.0.0.1:{port}: {describe(error)}. Try another --port") from error
    runner = web.AppRunner(viewer.app(), access_log=None, handler_cancellation=True, shutdown_timeout=1)
    await runner.setup()
    try:
        await web.SockSite(runner, listener).start()
        viewer.warm_up()
        yield f"http://127.0.0.1:{listener.getsockname()[1]}"
    finally:
        await runner.cleanup()
        await viewer.close()


async def serve(roots: Sequence[Path], port: int, tokenizer: Path | None, ready: Callable[[str], None]) -> None:
    """Until SIGINT or SIGTERM."""
    stop = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    async with viewing(roots, port, tokenizer) as url:
        ready(url)
        await stop.wait()
