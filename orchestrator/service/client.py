"""The rollout service's client."""

import math
import os
import time
from collections.abc import Mapping
from http.client import HTTPException
from pathlib import Path
from typing import Any, TypeVar
from urllib.error import HTTPError
from urllib.parse import quote
from urllib.request import ProxyHandler, Request, build_opener

import msgspec

from rolltap.core.errors import RolltapError, describe
from rolltap.orchestrator.service.wire import MAX_WAIT_SECONDS, Job, JobEpisode, JobRequest, Weights

_PATIENCE_SECONDS = 600  # an engine may take minutes to load an adapter

T = TypeVar("T")


class RolloutClient:
    """Talks to `rolltap service`. Its methods block, threads may share it, and every fault is a `RolltapError`."""

    def __init__(self, url: str, *, key: str | None = None) -> None:
        """The key defaults to ROLLTAP_ADMIN_KEY."""
        if not url.startswith(("http://", "https://")):
            raise RolltapError(f"expected the service's address, such as http://127.0.0.1:8100, found {url!r}")
        self._url = url.rstrip("/")
        self._key = (key or os.environ.get("ROLLTAP_ADMIN_KEY", "")).strip()
        self._opener = build_opener(ProxyHandler({}))  # the key is for the service alone

    def tasks(self) -> dict[str, list[str]]:
        """The ids of the config's tasks, by split."""
        return self._decoded(self._send("/tasks"), dict[str, list[str]])

    def submit(
        self,
        task: str | Mapping[str, Any],
        *,
        group_size: int | None = None,
        temperature: float | None = None,
        top_p: float | None = None,
        max_tokens: int | None = None,
        seed: int | None = None,
        callback: str | None = None,
    ) -> str:
        """Starts a group of episodes on a task, given by its id or as a row. Returns the job's id."""
        request = JobRequest(
            task=dict(task) if isinstance(task, Mapping) else task,
            group_size=group_size,
            temperature=temperature,
            top_p=top_p,
            max_tokens=max_tokens,
            seed=seed,
            callback=callback,
        )
        return self._decoded(self._send("/jobs", request), Job).job_id

    def wait(self, job_id: str, *, seconds: float = math.inf) -> Job:
        """The job once it has ended, or as it stands after `seconds`. With 0, it polls."""
        deadline = time.monotonic() + seconds
        while True:
            left = min(max(0, deadline - time.monotonic()), MAX_WAIT_SECONDS)
            job = self._decoded(self._send(f"{_path(job_id)}?wait={left:.3f}"), Job)
            if job.status != "running" or time.monotonic() >= deadline:
                return job

    def cancel(self, job_id: str) -> Job:
        """Returns once nothing of the job is running. Episodes that had finished are kept."""
        return self._decoded(self._send(f"{_path(job_id)}/cancel", {}), Job)

    def episodes(self, job_id: str) -> list[JobEpisode]:
        """Those that have finished so far, each with its reward and samples."""
        return [self._decoded(line, JobEpisode) for line in self._send(f"{_path(job_id)}/episodes").splitlines()]

    def publish(self, adapter: str | os.PathLike[str], version: int) -> None:
        """Later calls sample from this LoRA adapter. The service must find its folder at the same path."""
        self._send("/weights", Weights(str(Path(adapter).absolute()), version))

    def _send(self, path: str, body: object = None) -> bytes:
        data = None if body is None else msgspec.json.encode(body)
        request = Request(self._url + path, data, {"Content-Type": "application/json"})
        if self._key:
            request.add_unredirected_header("Authorization", f"Bearer {self._key}")
        try:
            with self._opener.open(request, timeout=_PATIENCE_SECONDS) as response:
                return bytes(response.read())
        except HTTPError as error:
            with error:
                said = self._decoded(error.read(), _Refused).error.message
            raise RolltapError(f"the service refused {path} with status {error.code}: {said}") from None
        except (OSError, HTTPException) as error:
            raise RolltapError(f"the service at {self._url} did not answer {path}: {describe(error)}") from error

    def _decoded(self, data: bytes, kind: type[T]) -> T:
        try:
            return msgspec.json.decode(data, type=kind)
        except msgspec.DecodeError:
            raise RolltapError(f"{self._url} is not a rollout service: it answered {data[:100]!r}") from None


class _Said(msgspec.Struct):
    message: str


class _Refused(msgspec.Struct):
    error: _Said


def _path(job_id: str) -> str:
    return f"/jobs/{quote(job_id, safe='')}"
