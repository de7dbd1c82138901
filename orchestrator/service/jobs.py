"""The service's jobs. It holds their episodes' ids alone; the trace store has the rest."""

import asyncio
import logging
import secrets
from collections import deque
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from urllib.parse import urlsplit

import aiohttp
import msgspec
from msgspec.structs import replace

from rolltap.core.errors import RolltapError, describe
from rolltap.gateway.types import RequestError
from rolltap.harness.tasks.base import Task
from rolltap.harness.tasks.inline import InlineTasks
from rolltap.harness.tasks.splits import Splits, split_key
from rolltap.orchestrator.collector import Collector, why_unscored
from rolltap.orchestrator.service.wire import Job, JobEpisode, JobRequest, JobSample
from rolltap.traces.rewards import reward
from rolltap.traces.samples import by_id, chains, sample_of
from rolltap.traces.types import Sampling, Trace

READ_AT_ONCE = 16

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Bounds:
    running_episodes: int = 16_384
    running_bytes: int = 256 << 20  # of the requests, since an inline task stays in memory
    kept_episodes: int = 100_000  # of ended jobs. The oldest are forgotten
    callback_pauses: tuple[float, ...] = (0, 1, 10)  # before each try


@dataclass
class _Entry:
    job: Job
    request_bytes: int
    episode_ids: list[str] = field(default_factory=list)
    work: asyncio.Task[list[str]] | None = None
    ended: asyncio.Event = field(default_factory=asyncio.Event)

    def note(self, episode_id: str) -> None:
        self.episode_ids.append(episode_id)
        self.job = replace(self.job, finished=len(self.episode_ids))


class Jobs:
    def __init__(self, episodes: Collector, tasks: Splits, bounds: Bounds) -> None:
        self._episodes = episodes
        self._bounds = bounds
        self._reserved = {split_key(task) for split, own in tasks.items() if split != "train" for task in own}
        self._tasks = {task.task_id: task for split in tasks.values() for task in split}
        self._inline = InlineTasks(episodes.config.tasks)
        self._entries: dict[str, _Entry] = {}
        self._following: set[asyncio.Task[None]] = set()
        self._ended: deque[str] = deque()
        self._running_episodes = self._running_bytes = self._kept_episodes = 0
        self._closed = False

    async def submit(self, request: JobRequest, request_bytes: int) -> Job:
        if request.callback is not None and not _is_url(request.callback):
            raise RequestError("invalid", "callback: expected an http:// or https:// address")
        try:
            task = await asyncio.to_thread(self._task, request)
        except RolltapError as error:
            raise RequestError("invalid", str(error)) from error
        size = request.group_size or self._episodes.config.rollout.group_size
        if self._closed:
            raise RequestError("busy", "the service is stopping")
        if (
            self._running_episodes + size > self._bounds.running_episodes
            or self._running_bytes + request_bytes > self._bounds.running_bytes
        ):
            raise RequestError(
                "busy", f"the service is full, with {self._running_episodes} episodes. Wait for a job to end"
            )
        self._running_episodes += size
        self._running_bytes += request_bytes
        job_id = secrets.token_hex(8)
        entry = _Entry(Job(job_id=job_id, task_id=task.task_id[:200], group_size=size), request_bytes)
        trains = task.split in (None, "train") and split_key(task) not in self._reserved
        metadata = {"phase": "service" if trains else "service-heldout", "job": job_id}
        settings = self._episodes.config.memory
        memory = settings.grant(write=trains) if settings else None
        entry.work = asyncio.create_task(
            self._episodes.rollouts.run([task], size, self._sampling(request), metadata, entry.note, memory)
        )
        self._entries[job_id] = entry
        following = asyncio.create_task(self._follow(entry, request.callback))
        self._following.add(following)
        following.add_done_callback(self._following.discard)
        return entry.job

    async def wait(self, job_id: str, seconds: float) -> Job:
        """Wait until a job ends, or for that many seconds, and return its state."""
        entry = self._entry(job_id)
        try:
            async with asyncio.timeout(seconds):
                await entry.ended.wait()
        except TimeoutError:
            pass
        return entry.job

    async def cancel(self, job_id: str) -> Job:
        """Cancel a job, and return once nothing of it is running."""
        entry = self._entry(job_id)
        if entry.work and not entry.work.cancelling():
            entry.work.cancel()
        await entry.ended.wait()
        return entry.job

    def finished(self, job_id: str) -> AsyncIterator[JobEpisode]:
        """Read a job's finished episodes, in the order in which they finished. An unknown job is refused at once."""
        episode_ids = [*self._entry(job_id).episode_ids]

        async def read() -> AsyncIterator[JobEpisode]:
            for start in range(0, len(episode_ids), READ_AT_ONCE):
                for episode in await asyncio.to_thread(self._read, episode_ids[start : start + READ_AT_ONCE]):
                    yield episode

        return read()

    async def close(self) -> None:
        """Cancel every job. Their callbacks get a moment to finish."""
        self._closed = True
        await asyncio.gather(*(self.cancel(job_id) for job_id, entry in self._entries.items() if entry.work))
        if self._following:
            _, late = await asyncio.wait(self._following, timeout=2)
            for following in late:
                following.cancel()

    def _entry(self, job_id: str) -> _Entry:
        if job_id not in self._entries:
            raise RequestError("not_found", f"there is no job {job_id[:60]!r}. Old ones are forgotten, as on a restart")
        return self._entries[job_id]

    def _task(self, request: JobRequest) -> Task:
        if isinstance(request.task, dict):
            task = self._inline.read(request.task)
            missing = task.missing_requirements(self._episodes.rollouts.sandbox)
            if missing:
                raise RolltapError(f"{task.place} cannot run here: {missing}")
        else:
            name = str(request.task)
            if name not in self._tasks:
                raise RolltapError(f"task: the config has no task {name[:200]!r}. GET /tasks lists them")
            task = self._tasks[name]
        if self._episodes.config.agent.answer_only:
            task.require_answer_read("agent.answer_only")
        return task

    def _sampling(self, request: JobRequest) -> Sampling:
        usual = self._episodes.sampling(self._episodes.config.rollout.temperature, secrets.randbits(48))
        given = {key: getattr(request, key) for key in ("temperature", "top_p", "max_tokens", "seed")}
        return replace(usual, **{key: value for key, value in given.items() if value is not None})

    def _read(self, episode_ids: list[str]) -> list[JobEpisode]:
        traces = self._episodes.reader.read(episode_ids)
        if len(traces) < len(episode_ids):
            raise RolltapError(f"{self._episodes.reader.folder} has lost episodes of this job")
        return [*map(_episode_of, traces)]

    async def _follow(self, entry: _Entry, callback: str | None) -> None:
        """Wait for a job to end, record how, call its callback, and forget the oldest jobs."""
        assert entry.work
        await asyncio.wait([entry.work])
        if entry.work.cancelled():
            entry.job = replace(entry.job, status="cancelled")
        elif error := entry.work.exception():
            log.error("job %s failed", entry.job.job_id, exc_info=None if isinstance(error, RolltapError) else error)
            entry.job = replace(entry.job, status="failed", error=describe(error)[:1000])
        else:
            entry.job = replace(entry.job, status="done")
        entry.work = None  # it may hold the task
        entry.ended.set()
        if callback:  # it still counts as running, so that callbacks to a dead host cannot pile up
            entry.job = replace(entry.job, callback_error=await self._call_back(callback, entry.job))
        self._running_episodes -= entry.job.group_size
        self._running_bytes -= entry.request_bytes
        self._kept_episodes += entry.job.group_size
        self._ended.append(entry.job.job_id)
        while self._kept_episodes > self._bounds.kept_episodes:
            self._kept_episodes -= self._entries.pop(self._ended.popleft()).job.group_size

    async def _call_back(self, url: str, job: Job) -> str | None:
        """Post a job to its callback. Returns why that failed, if so, without the address: it may hold a secret."""
        fault = None
        for pause in self._bounds.callback_pauses:
            await asyncio.sleep(pause)
            try:
                async with (
                    asyncio.timeout(10),
                    aiohttp.request("POST", url, json=msgspec.to_builtins(job), allow_redirects=False) as response,
                ):
                    if response.status // 100 == 2:
                        return None
                    fault = f"it answered with status {response.status}"
            except (aiohttp.ClientError, TimeoutError, ValueError) as error:
                fault = f"it did not answer: {type(error).__name__}"
        return fault


def _is_url(text: str) -> bool:
    try:
        parts = urlsplit(text)
        return parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        return False


def _episode_of(trace: Trace) -> JobEpisode:
    calls = by_id(trace)
    samples = []
    for chain in chains(trace):
        sample = sample_of(chain, calls)
        versions = tuple(call.weight_version for call in chain)
        samples.append(JobSample(sample.input_ids, sample.loss_mask, sample.logprobs, versions, sample.constraints))
    value = reward(trace)
    detail = why_unscored(trace) if value is None else trace.episode.detail
    return JobEpisode(trace.episode.episode_id, trace.episode.status, value, detail, tuple(samples))
