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

Evaluate = Callable[[AgentSettings, Sequence[Task], str], Awaitable[list[Trace]]]

_values = partial(by_task, unscored=0)  # as in a training's validation: an edit must not gain by breaking a verifier


@dataclass
class Search:
    evaluate: Evaluate
    tasks: Sequence[Task]
    validation: Sequence[Task]
    agent: AgentSettings  # the best so far
    searched: Sequence[Trace] = ()  # its episodes of `tasks`
    validated: Sequence[Trace] = ()  # and of `validation`

    async def failures(self) -> list[Failed]:
        self.searched = self.searched or await self.evaluate(self.agent, self.tasks, "search")
        pairs = zip(self.tasks, self.searched, strict=True)
        return [(task, trace) for task, trace in pairs if has_failed(trace) and trace.episode.status != "error"]

    async def attempt(self, key: Editable, value: Any) -> Edit:
        """Try an edit. To be kept, it must gain on the searched tasks, then on validation beyond chance."""
        if value is None:
            return Edit(key, reason="the proposer gave no new value that could be used")
        try:
            agent = edited(self.agent, key, value)
        except RolltapError as error:
            return Edit(key, value, reason=f"it is not valid: {error}")
        searched = await self.evaluate(agent, self.tasks, "search")
        search_gain = paired(_values(searched), _values(self.searched))
        if not search_gain or search_gain.value <= 0:
            return Edit(key, value, reason="it does not help the tasks that it was made for", search=search_gain)

        self.validated = self.validated or await self.evaluate(self.agent, self.validation, "validation")
        validated = await self.evaluate(agent, self.validation, "validation")
        validation_gain = paired(_values(validated), _values(self.validated))
        if not validation_gain or validation_gain.sign <= 0:
            reason = "it has no measurable gain beyond the searched tasks"
            return Edit(key, value, reason=reason, search=search_gain, validation=validation_gain)

        self.agent = agent
        self.searched = searched
        self.validated = validated
        return Edit(key, value, kept=True, search=search_gain, validation=validation_gain)
