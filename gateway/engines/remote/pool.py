"""Several servers of one model, as one engine."""

import asyncio
import logging
from collections import OrderedDict
from collections.abc import AsyncGenerator, Awaitable, Collection, Sequence
from contextlib import aclosing
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

from msgspec.structs import replace

from rolltap.gateway.engines.base import (
    Engine,
    EngineError,
    Generation,
    Tokens,
    adjustments_of,
    follows_grammars,
    takes_arrays,
)
from rolltap.gateway.engines.remote.base import later_seed
from rolltap.gateway.engines.weights import WeightsKind, load_weights, shares_weights

T = TypeVar("T")

CHECK_SECONDS = 2.0
MISSES_BEFORE_ABANDONING = 3
REMEMBERED_EPISODES = 50_000

log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)  # two of them may share a path and a version, and still differ
class _Weights:
    path: Path
    version: int
    kind: WeightsKind


@dataclass(eq=False)
class _Member:
    engine: Engine
    weights: _Weights | None = None
    up: bool = True
    misses: int = 0  # health checks failed in a row
    calls: int = 0  # in flight
    episodes: int = 0  # ever given to it
    waits: set[asyncio.Timeout] = field(default_factory=set)
    check: asyncio.Task[None] | None = None

    async def wait(self, work: Awaitable[T]) -> T:
        """Wait for work, unless the health check gives up: a machine that vanishes or freezes closes no connection."""
        try:
            async with asyncio.timeout(None) as wait:
                self.waits.add(wait)
                try:
                    return await work
                finally:
                    self.waits.discard(wait)
        except TimeoutError:
            raise EngineError(f"{self.engine} stopped answering") from None

    def fail(self, reason: object) -> None:
        if self.up:
            log.warning("%s gets no calls until it passes a health check: %s", self.engine, reason)
        self.up = False


class Pool:
    def __init__(
        self, engines: Sequence[Engine], check_seconds: float = CHECK_SECONDS, remembered: int = REMEMBERED_EPISODES
    ) -> None:
        self.context_window = min(engine.context_window for engine in engines)
        self.follows_schemas = all(engine.follows_schemas for engine in engines)
        self.follows_grammars = all(map(follows_grammars, engines))
        self.adjustments = frozenset.intersection(*map(adjustments_of, engines))
        self.shares_weights = any(map(shares_weights, engines))
        self.takes_arrays = all(map(takes_arrays, engines))
        self.engines = tuple(engines)
        self._members = [_Member(engine) for engine in engines]
        self._homes: OrderedDict[str, _Member] = OrderedDict()  # where each episode's prefix is cached
        self._remembered = remembered
        self._weights: _Weights | None = None
        self._loading = asyncio.Lock()
        self._watches = [asyncio.create_task(self._watch(member, check_seconds)) for member in self._members]

    async def generate(self, generation: Generation) -> AsyncGenerator[Tokens, None]:
        """Sample a reply. If a server fails, another with the same weights resumes from the tokens so far."""
        ids: list[int] = []
        untried = list(self._members)
        failure = "all failed their health checks"
        weights = self._weights
        version = 0
        while usable := [member for member in await self._usable(untried) if not ids or member.weights is weights]:
            member = self._choose(generation.episode_id, usable)
            weights = member.weights
            member.calls += 1
            try:
                async with aclosing(member.engine.generate(_rest(generation, ids))) as stream:
                    while tokens := await member.wait(anext(stream, None)):
                        if ids and tokens.weight_version != version:
                            break  # its weights changed as the call began
                        version = tokens.weight_version
                        ids += tokens.ids
                        yield tokens
                        if tokens.finish:
                            return
                    else:
                        raise EngineError(f"the reply of {member.engine} broke off")
            except EngineError as error:
                failure = str(error)
                member.fail(failure)
            finally:
                member.calls -= 1
            if len(ids) >= generation.max_tokens:
                yield Tokens([], [], version, "length")
                return
            if ids and (generation.schema or generation.grammar or generation.penalises):
                break  # another server would start the schema, or the count of repeated tokens, again
            untried.remove(member)
        if ids:
            raise EngineError(f"no other server can resume from the middle of this reply: {failure}")
        raise EngineError(f"none of the {len(self._members)} engine servers could answer: {failure}")

    async def load_adapter(self, path: Path, version: int) -> None:
        """Succeeds if any server takes it. The others get no calls until they have it too."""
        # Half done, it would leave the servers unlike.
        await asyncio.shield(self._publish(_Weights(path, version, "adapter")))

    async def load_checkpoint(self, path: Path, version: int) -> None:
        await asyncio.shield(self._publish(_Weights(path, version, "checkpoint")))

    async def _publish(self, weights: _Weights) -> None:
        await self._usable(self._members)
        async with self._loading:
            up = [member for member in self._members if member.up]
            errors = await asyncio.gather(*(self._load(member, weights) for member in up))
            if all(errors):
                raise next(filter(None, errors), EngineError("no engine server is up to take the weights"))
            self._weights = weights
            for member, error in zip(up, errors, strict=True):
                if error:
                    member.fail(error)

    async def healthy(self) -> bool:
        return any(member.up for member in self._members)

    async def close(self) -> None:
        tasks = [*self._watches, *(member.check for member in self._members if member.check)]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        await asyncio.gather(*(member.engine.close() for member in self._members))

    async def _usable(self, members: Collection[_Member]) -> list[_Member]:
        if members and not any(member.up for member in members):  # one bad request may have failed on them all
            await asyncio.wait([self._checking(member) for member in members])
        return [member for member in members if member.up]

    def _choose(self, episode_id: str, usable: list[_Member]) -> _Member:
        member = self._homes.pop(episode_id, None)
        if member is None or member not in usable:
            member = min(usable, key=lambda member: (member.calls, member.episodes))
            member.episodes += 1
        if episode_id:
            self._homes[episode_id] = member
            if len(self._homes) > self._remembered:
                self._homes.popitem(last=False)
        return member

    async def _load(self, member: _Member, weights: _Weights) -> EngineError | None:
        try:
            await member.wait(load_weights(member.engine, weights.kind, weights.path, weights.version))
        except EngineError as error:
            return error
        member.weights = weights
        return None

    async def _watch(self, member: _Member, seconds: float) -> None:
        while True:
            await asyncio.sleep(seconds)
            await self._checking(member)

    def _checking(self, member: _Member) -> asyncio.Task[None]:
        if not member.check or member.check.done():
            member.check = asyncio.create_task(self._check(member))
        return member.check

    async def _check(self, member: _Member) -> None:
        if not await member.engine.healthy():
            member.fail("it failed one")
            member.misses += 1
            # With nowhere else to go, a call does better to wait: the server may only be busy.
            if member.misses >= MISSES_BEFORE_ABANDONING and await self.healthy():
                while member.waits:
                    member.waits.pop().reschedule(0)
            return
        member.misses = 0
        if member.up:
            return
        async with self._loading:
            if self._weights and member.weights is not self._weights:
                error = await self._load(member, self._weights)
                if error:
                    log.warning("%s answers, but does not take the current weights: %s", member.engine, error)
                    return
            member.up = True
            log.warning("%s takes calls again", member.engine)


def _rest(generation: Generation, ids: list[int]) -> Generation:
    if not ids:
        return generation
    return replace(
        generation,
        prompt_ids=[*generation.prompt_ids, *ids],
        max_tokens=generation.max_tokens - len(ids),
        seed=later_seed(generation.seed, len(ids)),
    )
