"""Serve the page and its data: on loopback, and by GET alone."""

import asyncio
import socket
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

import msgspec
from aiohttp import web

from rolltap.core.errors import RolltapError, describe
from rolltap.core.serving import stop_signal
from rolltap.viewer.changes import changes_view
from rolltap.viewer.library import Library
from rolltap.viewer.peers import is_another_user
from rolltap.viewer.requests import NotFound, Query
from rolltap.viewer.runs import Run
from rolltap.viewer.views import Views

PAGE = Path(__file__).with_name("page")
VIEWS = {
    "choices": Views.choices,
    "episodes": Views.episodes,
    "suspects": Views.suspects,
    "failures": Views.failures,
    "agent": Views.agent,
    "episode": Views.episode,
    "tokens": Views.tokens,
    "splits": Views.splits,
    "group": Views.group,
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

T = TypeVar("T")


class Routes:
    def __init__(self, library: Library) -> None:
        self._library = library

    def app(self, any_user: bool) -> web.Application:
        app = web.Application(middlewares=[_guarded] if any_user else [_guarded, _own_user_only])
        app.router.add_get("/api/runs", self._runs)
        app.router.add_get("/api/run", self._run)
        app.router.add_get("/api/changes", self._changes)
        app.router.add_get("/api/pair", self._pair)
        app.router.add_get("/api/{view}", self._view)
        app.router.add_get("/{name:[a-z.]*}", _file)
        return app

    async def _runs(self, _: web.Request) -> web.Response:
        runs = [{"name": name, **Run(folder).headline()} for name, folder in self._library.runs().items()]
        return _json({"runs": runs, "home": self._library.home()})

    async def _run(self, request: web.Request) -> web.Response:
        names = request.query.get("run"), request.query.get("vs")
        runs = {name: Run(self._library.folder(name)) for name in names if name}
        shown = [
            {
                "name": name,
                "curves": run.curves(),
                "settings": run.settings(),
                "scorecard": run.scorecard(),
                **run.learning(),
                **run.headline(),
            }
            for name, run in runs.items()
        ]
        try:
            changes = await self._compare(request.query)
        except RolltapError as error:  # the curves can still be shown
            changes = {"error": _text(error)}
        problems = [line for run in runs.values() for line in _lines(run.problems)]
        problems += changes.get("problems", [])
        return _json({"runs": shown, "changes": changes, "more": changes.get("more"), "problems": problems})

    async def _changes(self, request: web.Request) -> web.Response:
        return _json(await self._compare(request.query))

    async def _compare(self, query: Query) -> dict[str, Any]:
        """Compare an evaluation with an earlier one: the run's own, or one of the run that `vs` names."""
        after = await self._ask(query.get("run"), lambda views: views.side(query.get("after")))
        if "vs" in query:
            before = await self._ask(query["vs"], lambda views: views.side(query.get("before")))
        else:
            name = query.get("before")
            before = await self._ask(query.get("run"), lambda views: views.side(name, baseline_of=after.name))
        return changes_view(before, after, query) | {"problems": _lines(before.problems | after.problems)}

    async def _pair(self, request: web.Request) -> web.Response:
        """Show a task's two episodes, which may be of two runs."""
        query = request.query
        run = query.get("run")
        before = await self._ask(query.get("vs", run), lambda views: views.member(query.get("before", "")))
        after = await self._ask(run, lambda views: views.member(query.get("after", "")))
        return _json({"before": before, "after": after})

    async def _view(self, request: web.Request) -> web.Response:
        """Answer for one run. If an earlier run of its name has what this one lacks, say which."""
        view = VIEWS.get(request.match_info["view"])
        if not view:
            raise web.HTTPNotFound

        def answer(views: Views) -> web.Response:
            return _json(view(views, request.query) | {"problems": _lines(views.dataset.problems)})

        run = request.query.get("run", "")
        try:
            return await self._ask(run, answer)
        except NotFound:
            for earlier in self._library.earlier(run):
                with suppress(NotFound):
                    await self._ask(earlier, answer)
                    return _json({"moved_to": earlier})
            raise

    async def _ask(self, run: str | None, work: Callable[[Views], T]) -> T:
        return await asyncio.wrap_future(self._library.ask(self._library.folder(run), work))


def _lines(problems: Mapping[Path, str]) -> list[str]:
    return sorted(f"{path}: {problem}".encode(errors="replace").decode() for path, problem in problems.items())


def _text(error: Exception) -> str:
    return describe(error).encode(errors="replace").decode()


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
    """Refuse other host names, turn errors into JSON, and set the security headers.

    Another site could point its own name at 127.0.0.1, and so read the traces through the user's browser.
    """
    host = request.host.lower()
    hostname = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
    try:
        if hostname not in _HOSTS:
            raise web.HTTPForbidden(text="open the viewer as 127.0.0.1 or localhost")
        response = await handler(request)
    except (RolltapError, OSError) as error:
        response = _json({"error": _text(error)}, 404 if isinstance(error, NotFound) else 400)
    response.headers.update(_HEADERS)
    return response


@web.middleware
async def _own_user_only(
    request: web.Request, handler: Callable[[web.Request], Awaitable[web.StreamResponse]]
) -> web.StreamResponse:
    """Refuse the machine's other users, who can reach loopback but may not read the traces' files."""
    client, server = request.get_extra_info("peername"), request.get_extra_info("sockname")
    if request.path.startswith("/api/") and (not client or is_another_user(client[1], server[1])):
        return _json({"error": "another user started this viewer, and without --any-user"}, 403)
    return await handler(request)


@asynccontextmanager
async def viewing(library: Library, port: int = 0, any_user: bool = False) -> AsyncIterator[str]:
    """Serve the viewer while the context is open, and yield its URL."""
    try:
        listener = socket.create_server(("127.0.0.1", port))
    except OSError as error:
        raise RolltapError(f"cannot listen on 127.0.0.1:{port}: {describe(error)}. Try another --port") from error
    runner = web.AppRunner(
        Routes(library).app(any_user), access_log=None, handler_cancellation=True, shutdown_timeout=1
    )
    await runner.setup()
    try:
        await web.SockSite(runner, listener).start()
        yield f"http://127.0.0.1:{listener.getsockname()[1]}"
    finally:
        await runner.cleanup()


async def serve(library: Library, port: int, ready: Callable[[str], None], any_user: bool = False) -> None:
    """Serve the viewer until SIGINT or SIGTERM."""
    stop = stop_signal()
    async with viewing(library, port, any_user) as url:
        ready(url)
        await stop.wait()
