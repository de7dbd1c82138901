"""The user's functions that run on the host around each episode, such as to give it a fresh database."""

import asyncio
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any, Self

from rolltap.core.cancellation import shielded
from rolltap.core.errors import RolltapError
from rolltap.core.plugins import UserCodeError, load_plugin
from rolltap.core.terminal import warn
from rolltap.harness.agents.base import AgentSettings
from rolltap.harness.agents.function import Episode, EpisodeFunction, call_with_row, checked


@dataclass(frozen=True)
class Hooks:
    setup: EpisodeFunction | None = None
    teardown: EpisodeFunction | None = None
    seconds: float = 600  # for each

    @classmethod
    def of(cls, settings: AgentSettings, setup: Any = None, teardown: Any = None) -> Self:
        """Load the hooks that the settings name. A function that is given takes the place of the named one."""

        def hook(given: Any, reference: str | None, key: str) -> EpisodeFunction | None:
            function = given or (load_plugin(reference, key) if reference else None)
            return None if function is None else checked(function, key)

        return cls(hook(setup, settings.setup, "agent.setup"), hook(teardown, settings.teardown, "agent.teardown"))

    @asynccontextmanager
    async def around(self, row: Mapping[str, Any], episode: Episode) -> AsyncIterator[None]:
        """Run set-up before the block, and teardown after it, even if set-up failed. A failed teardown only warns."""
        try:
            if self.setup:
                await self._call(self.setup, row, episode, "agent.setup")
            yield
        finally:
            if self.teardown:
                await shielded(self._tear_down(self.teardown, row, episode))

    async def _tear_down(self, teardown: EpisodeFunction, row: Mapping[str, Any], episode: Episode) -> None:
        try:
            await self._call(teardown, row, episode, "agent.teardown")
        except RolltapError as error:
            if not isinstance(error.__cause__, UserCodeError):  # that has been shown
                warn(f"episode {episode.episode_id}: {error}")

    async def _call(self, hook: EpisodeFunction, row: Mapping[str, Any], episode: Episode, key: str) -> None:
        try:
            async with asyncio.timeout(self.seconds):
                await call_with_row(hook, row, episode, key)
        except UserCodeError as failure:
            raise RolltapError(f"{key} raised {failure}") from failure
        except TimeoutError:
            raise RolltapError(f"{key} did not return within {self.seconds:g} s") from None
