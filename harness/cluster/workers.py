"""Keep workers on a Ray cluster's nodes as they come and go, and hand each episode to the least busy."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any
from urllib.parse import urlsplit

import ray
from ray.exceptions import RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from rolltap.core.cancellation import run_uncancellable, shielded
from rolltap.core.errors import RolltapError, describe
from rolltap.core.terminal import say, warn
from rolltap.core.text import cut_middle
from rolltap.harness.agents.base import Agent
from rolltap.harness.cluster.node import Node, TaskRef, WorkerSpec
from rolltap.harness.cluster.settings import ClusterSettings
from rolltap.harness.gateway_client import Endpoint, NoGateway
from rolltap.harness.rollout import WorkerLost
from rolltap.harness.tasks.base import Task
from rolltap.harness.tasks.inline import INLINE
from rolltap.harness.worker import RunEpisode
from rolltap.traces.types import Assessment

POLL_SECONDS = 1  # between looks for new nodes
REST_SECONDS = 30  # before a node on which a worker failed to start is tried again
STOP_SECONDS = 30  # for a worker to clear a cancelled episode away


@asynccontextmanager
async def connected(address: str) -> AsyncIterator[str]:
    """Join the Ray cluster, and yield this machine's address in it.

    Ray is started off the main thread, where it leaves our handler of SIGTERM alone.
    """
    try:
        try:
            if address != "auto":  # Ray would try a wrong address for minutes
                head = urlsplit(f"//{address}")
                _, writer = await asyncio.wait_for(asyncio.open_connection(head.hostname, head.port), 10)
                writer.close()
            await run_uncancellable(lambda: ray.init(address, logging_level=logging.ERROR, log_to_driver=False))
        except (OSError, RuntimeError, ValueError, RayError) as error:
            raise RolltapError(f"cluster.address: cannot join Ray at {address}: {describe(error)}") from error
        yield ray.util.get_node_ip_address()
    finally:
        await run_uncancellable(ray.shutdown)


@dataclass(eq=False)
class _Member:
    actor: Any
    name: str
    capacity: int
    load: int = 0


class RayWorkers:
    def __init__(self, settings: ClusterSettings, spec: WorkerSpec, agent: Agent, tasks: Iterable[Task]) -> None:
        self.retries = settings.retries
        self._settings = settings
        self._spec = spec
        self._agent = agent
        self._tasks = {task.task_id: task for task in tasks}
        self._members: dict[tuple[str, int], _Member] = {}  # by node, and number on it
        self._starting: dict[tuple[str, int], asyncio.Task[None]] = {}
        self._faults: dict[tuple[str, int], tuple[float, str]] = {}
        self._said_local = False
        self._turn = asyncio.Lock()
        self._changed = asyncio.Event()

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Start the workers, and follow the cluster's nodes meanwhile. The workers end when the cluster is left."""
        watcher = None
        try:
            await self._sync_with_nodes()
            await asyncio.gather(*self._starting.values())
            if self._faults and not self._members:
                raise RolltapError(f"cluster: no worker could start. {self._last_fault()}")
            if not self._members:
                say(f"cluster: waiting for a node with the resource {self._settings.resource}")
            watcher = asyncio.create_task(self._watch_nodes())
            yield
        finally:
            tasks = [task for task in (watcher, *self._starting.values()) if task]
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    def takes(self, agent: Agent, task: Task) -> bool:
        """Tell whether a worker can run this episode. It can build only the config's own agent and tasks."""
        is_the_configs = self._tasks.get(task.task_id) == replace(task, ranked_later=False)
        taken = agent is self._agent and (task.place == INLINE or is_the_configs)
        if not (taken or self._said_local):
            self._said_local = True
            say(f"cluster: episodes that are not the config's, as of {task.task_id}, run in this process")
        return taken

    @asynccontextmanager
    async def reserve(self, task: Task) -> AsyncIterator[RunEpisode]:
        """Wait for a free place on the least busy worker, and yield the function that runs the episode there."""
        async with self._turn:  # so that one waiter wakes for each free place, and in order
            while not (free := [member for member in self._members.values() if member.load < member.capacity]):
                await self._wait_for_change()
        member = min(free, key=lambda member: member.load / member.capacity)
        member.load += 1
        try:
            yield partial(self._run_episode, member, task)
        finally:
            member.load -= 1
            if not member.load and member not in self._members.values():
                ray.kill(member.actor)  # it may be alive, and only cut off
            self._changed.set()

    async def _wait_for_change(self) -> None:
        self._changed.clear()
        seconds = self._settings.wait_seconds
        try:
            async with asyncio.timeout(None if self._members else seconds):
                await self._changed.wait()
        except TimeoutError:
            raise RolltapError(
                f"cluster.wait_seconds: there has been no worker for {seconds:g} s. {self._last_fault()}"
            ) from None

    async def _run_episode(self, member: _Member, task: Task, endpoint: Endpoint) -> Assessment | None:
        ref = TaskRef.of(task)
        call = member.actor.run_episode.remote(ref, endpoint.episode_id, endpoint.base_url, endpoint.api_key)
        try:
            assessment: Assessment | None = await call
            return assessment
        except asyncio.CancelledError:
            with suppress(RayError, TimeoutError):
                member.actor.stop.remote(endpoint.episode_id)
                await shielded(asyncio.wait_for(call, STOP_SECONDS))
            raise
        except RayError as error:
            if isinstance(error, RayTaskError) and not isinstance(error.cause, NoGateway):
                raise RolltapError(f"the worker on {member.name}: {_cause(error)}") from error
            lost = f"the worker on {member.name} was lost: {_cause(error)}"
            self._drop(member, lost)
            raise WorkerLost(lost) from error

    def _drop(self, member: _Member, why: str) -> None:
        if member in self._members.values():
            self._members = {place: other for place, other in self._members.items() if other is not member}
            self._changed.set()
            warn(why)

    async def _watch_nodes(self) -> None:
        while True:
            await asyncio.sleep(POLL_SECONDS)
            with suppress(RayError):  # the head may be restarting, and the workers keep running meanwhile
                await self._sync_with_nodes()

    async def _sync_with_nodes(self) -> None:
        resource = self._settings.resource
        for node in await asyncio.to_thread(ray.nodes):
            wanted = node["Alive"] and (resource is None or node["Resources"].get(resource))
            for number in range(self._settings.workers_per_node):
                place = (node["NodeID"], number)
                member = self._members.get(place)
                if member and not wanted:  # the loss of an idle worker would not show otherwise
                    self._drop(member, f"the worker on {member.name} was lost: its node has left")
                resting = place in self._faults and time.monotonic() < self._faults[place][0] + REST_SECONDS
                if wanted and not (resting or place in self._members or place in self._starting):
                    name = f"{node['NodeManagerAddress']} (node {node['NodeID'][:8]})"
                    self._starting[place] = asyncio.create_task(self._start(place, name))

    async def _start(self, place: tuple[str, int], name: str) -> None:
        kind: Any = ray.remote(Node)
        actor = kind.options(
            num_cpus=0,  # its pools are its bounds
            max_concurrency=1 << 20,
            scheduling_strategy=NodeAffinitySchedulingStrategy(place[0], soft=False),
            runtime_env={"env_vars": {"RAY_USE_UVLOOP": "0"}},  # the sandbox needs asyncio's own pipes
        ).remote(self._spec)
        try:
            async with asyncio.timeout(self._settings.wait_seconds):
                capacity, sandbox = await actor.start.remote()
        except (RayError, TimeoutError) as error:
            ray.kill(actor)
            fault = f"A worker on {name} did not start: {_cause(error)}"
            if place not in self._faults or self._faults[place][1] != fault:
                warn(fault)
            self._faults[place] = time.monotonic(), fault
        else:
            self._members[place] = _Member(actor, name, capacity)
            self._faults.pop(place, None)
            self._changed.set()
            say(f"worker: {name}, with {sandbox}")
        finally:
            del self._starting[place]

    def _last_fault(self) -> str:
        return max(self._faults.values(), default=(0, "See `ray status`."))[1]


def _cause(error: BaseException) -> str:
    """Describe an error briefly. Ray's own messages hold a whole traceback, whose end says most."""
    text = describe(error.cause if isinstance(error, RayTaskError) else error)
    return cut_middle(text, keep=700, marker=" … ")
