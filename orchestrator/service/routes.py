"""The rollout service's HTTP routes."""

import logging
import math
from pathlib import Path

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler

from rolltap.core.errors import RolltapError, describe
from rolltap.gateway.http.auth import Access
from rolltap.gateway.json_body import read_json, typed
from rolltap.gateway.types import RequestError
from rolltap.harness.gateway_client import GatewayClient, GatewayError, NoGateway
from rolltap.harness.tasks.splits import Splits
from rolltap.orchestrator.service.jobs import Jobs
from rolltap.orchestrator.service.wire import MAX_WAIT_SECONDS, JobRequest, Weights

MAX_BODY_BYTES = 4 << 20

log = logging.getLogger(__name__)


def _json(value: object, status: int = 200) -> web.Response:
    return web.Response(body=msgspec.json.encode(value), status=status, content_type="application/json")


def _error(status: int, message: str) -> web.Response:
    return _json({"error": {"message": message}}, status)


def build_app(jobs: Jobs, tasks: Splits, gateway: GatewayClient, key: str | None) -> web.Application:
    access = Access(key)

    @web.middleware
    async def guard(request: web.Request, handler: Handler) -> web.StreamResponse:
        try:
            access.require_local_client(request)
            if "Origin" in request.headers:  # even a local page could otherwise submit code
                raise RequestError("forbidden", "no web page may call the service")
            if request.path != "/health":
                access.require_admin(request)
            return await handler(request)
        except RequestError as error:
            unkeyed = error.kind == "unauthorized"
            return _error(error.status, "send `Authorization: Bearer KEY`" if unkeyed else str(error))
        except web.HTTPRequestEntityTooLarge:
            return _error(413, f"the body is over {MAX_BODY_BYTES >> 20} MiB")
        except web.HTTPClientError as error:
            return _error(error.status, f"{error.reason}: {request.method} {request.rel_url.raw_path}")
        except Exception as error:
            if not isinstance(error, RolltapError):
                log.exception("%s failed", request.rel_url.raw_path)
            return _error(500, describe(error))

    async def health(_: web.Request) -> web.Response:
        if await gateway.healthy():
            return _json({"status": "ok"})
        return _error(503, "the gateway or its engine does not answer")

    async def task_ids(_: web.Request) -> web.Response:
        return _json({split: [task.task_id for task in own] for split, own in tasks.items()})

    async def submit(request: web.Request) -> web.Response:
        body = await request.read()
        return _json(await jobs.submit(typed(read_json(body), JobRequest), len(body)))

    async def poll(request: web.Request) -> web.Response:
        try:
            seconds = float(request.query.get("wait", 0))
        except ValueError:
            seconds = math.nan
        if not 0 <= seconds <= MAX_WAIT_SECONDS:
            raise RequestError("invalid", f"wait: expected seconds, from 0 to {MAX_WAIT_SECONDS}")
        return _json(await jobs.wait(request.match_info["job"], seconds))

    async def cancel(request: web.Request) -> web.Response:
        return _json(await jobs.cancel(request.match_info["job"]))

    async def episodes(request: web.Request) -> web.StreamResponse:
        """Stream a line for each episode, since a group of long episodes may not fit in memory."""
        finished = jobs.finished(request.match_info["job"])
        response = web.StreamResponse(headers={"Content-Type": "application/jsonl"})
        await response.prepare(request)
        try:
            async for episode in finished:
                await response.write(msgspec.json.encode(episode) + b"\n")
        except Exception as error:
            log.error("%s failed: %s", request.rel_url.raw_path, describe(error))
            if request.transport:
                request.transport.abort()  # or the client would take some of the episodes for all
        return response

    async def publish(request: web.Request) -> web.Response:
        body = typed(read_json(await request.read()), Weights)
        try:
            await gateway.publish(Path(body.adapter), body.version)
        except GatewayError as error:
            return _error(503 if isinstance(error, NoGateway) else 400, str(error))
        return _json({"version": body.version})

    app = web.Application(middlewares=[guard], client_max_size=MAX_BODY_BYTES)
    app.add_routes([web.get("/health", health), web.get("/tasks", task_ids), web.post("/weights", publish)])
    app.add_routes([web.post("/jobs", submit), web.get("/jobs/{job}", poll), web.post("/jobs/{job}/cancel", cancel)])
    app.add_routes([web.get("/jobs/{job}/episodes", episodes)])
    return app
