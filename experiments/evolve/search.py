"""Decide which edits stay. It is given no held-out task."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from rolltap.core.errors import RolltapError
from rolltap.core.figures import paired
from rolltap.experiments.evolve.edits import Edit, edited
from rolltap.experiments.evolve.proposer import Failed
from rolltap.harness.agents.base import AgentSettings
from rolltap.harness.tasks.base import Task
from rolltap.orchestrator.outcomes import by_task
from rolltap.orchestrator.sections import Editable
from rolltap.traces.rewards import has_failed
from rolltap.traces.types import Trace

Play = Callable[[AgentSettings, Sequence[Task], str], Awaitable[list[Trace]]]

_values = partial(by_task, unscored=0)  # as in a training's validation: an edit must not gain by breaking a verifier


@dataclass
class Search:
    play: Play
    tasks: Sequence[Task]
    validation: Sequence[Task]
    agent: AgentSettings  # the best so far, as are the next two
    searched: Sequence[Trace] = ()
    validated: Sequence[Trace] = ()

    async def failures(self) -> list[Failed]:
        self.searched = self.searched or await self.play(self.agent, self.tasks, "search")
        pairs = zip(self.tasks, self.searched, strict=True)
        return [(task, trace) for task, trace in pairs if has_failed(trace) and trace.episode.status != "error"]

    async def attempt(self, key: Editable, value: Any) -> Edit:
        """It must gain on the searched tasks, and then on validation tasks by more than chance."""
        if value is None:
            return Edit(key, reason="the proposer gave no new value that could be used")
        try:
            agent = edited(self.agent, key, value)
        except RolltapError as error:
            return Edit(key, value, reason=f"it is not valid: {error}")
        searched = await self.play(agent, self.tasks, "search")
        if not (near := paired(_values(searched), _values(self.searched))) or near.value <= 0:
            return Edit(key, value, False, "it does not help the tasks that it was made for", near)
        self.validated = self.validated or await self.play(self.agent, self.validation, "validation")
        validated = await self.play(agent, self.validation, "validation")
        if not (far := paired(_values(validated), _values(self.validated))) or far.sign <= 0:
            return Edit(key, value, False, "it has no measurable gain beyond the searched tasks", near, far)
        self.agent, self.searched, self.validated = agent, searched, validated
        return Edit(key, value, True, "", near, far)
