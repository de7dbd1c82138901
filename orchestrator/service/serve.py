"""Put the rollout service together, and run it until told to stop."""

import asyncio
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import replace

from aiohttp import web

from rolltap.core.errors import RolltapError
from rolltap.core.serving import stop_signal
from rolltap.core.terminal import say
from rolltap.gateway.http.auth import is_loopback
from rolltap.gateway.serve import bound, url_of
from rolltap.harness.tasks.splits import Splits
from rolltap.orchestrator.collector import Collector, collector
from rolltap.orchestrator.config import Config
from rolltap.orchestrator.run import Run, open_run
from rolltap.orchestrator.service.jobs import Bounds, Jobs
from rolltap.orchestrator.service.routes import build_app


@asynccontextmanager
async def listening(
    episodes: Collector, tasks: Splits, listener: socket.socket, key: str | None, bounds: Bounds
) -> AsyncIterator[str]:
    """Serve on a bound socket. Gives the URL."""
    rollouts = replace(episodes.rollouts, unfinished=None)  # two requests may be alike, and are still two
    jobs = Jobs(replace(episodes, rollouts=rollouts), tasks, bounds)
    app = build_app(jobs, tasks, episodes.rollouts.gateway, key)
    runner = web.AppRunner(app, handler_cancellation=True, access_log=None, shutdown_timeout=2)
    await runner.setup()
    try:
        await web.SockSite(runner, listener, backlog=2048).start()
        yield url_of(listener)
    finally:
        try:
            await jobs.close()  # first, so that whoever waits on a job hears that it was cancelled
        finally:
            await runner.cleanup()


def serve(config: Config, host: str, port: int, key: str | None) -> None:
    """Runs until SIGINT or SIGTERM."""
    if not key and not is_loopback(host):
        raise RolltapError(f"{host} is open to other machines, so set ROLLTAP_ADMIN_KEY first")

    async def until_stopped(run: Run, listener: socket.socket) -> None:
        async with (
            collector(run, config.engine) as episodes,
            listening(episodes, run.tasks, listener, key, Bounds()) as url,
        ):
            stop = stop_signal()
            say(f"serving rollouts at {url}; recording to {episodes.reader.folder}")
            await stop.wait()

    with bound(host, port) as listener, open_run(config, "-service", needs=[]) as run:
        asyncio.run(until_stopped(run, listener))
