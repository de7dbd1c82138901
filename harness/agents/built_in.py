"""What the two built-in agents share: an opening, layers, a time limit, and how they end."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path

from rolltap.harness.agents.base import AgentSettings, Assignment, Ending
from rolltap.harness.agents.conversation import AgentContext, Overflow, Thread
from rolltap.harness.agents.layers import Work, delegating, planned
from rolltap.harness.agents.prompts import fill
from rolltap.harness.agents.state_file import Progress
from rolltap.traces.types import OVERFLOWED, EpisodeStatus, SideRule


class BuiltInAgent(ABC):
    readable: Sequence[Path] = ()
    side_calls: Sequence[SideRule] = ()
    system = ""

    def __init__(self, settings: AgentSettings) -> None:
        self._settings = settings

    @abstractmethod
    def _stock_examples(self, assignment: Assignment) -> Sequence[tuple[str, str]]: ...

    @abstractmethod
    def _work(self, assignment: Assignment, limit: asyncio.Timeout) -> Work:
        """Return the agent's bare loop, which the layers then wrap."""

    async def run(self, assignment: Assignment) -> Ending:
        settings = self._settings
        prompts = settings.prompts
        progress = Progress(assignment.workspace, assignment.resumed) if settings.state_files else None
        context = AgentContext(assignment.endpoint, self._opening(assignment), progress)
        task = fill(prompts.task, task=assignment.instruction)
        lead = Thread(context, name="lead", task=task)
        status: EpisodeStatus = "done"
        detail = None
        try:
            async with asyncio.timeout(min(settings.seconds, assignment.seconds)) as limit:
                work = self._work(assignment, limit)
                if settings.sub_agents:
                    work = delegating(work, prompts, settings.sub_agents, task)
                if settings.plan:
                    work = planned(work, prompts, settings.checks)
                await work(lead, task, assignment.max_turns or settings.max_turns)
        except TimeoutError:
            status = "timeout"
        except Overflow:
            detail = OVERFLOWED
        if progress:
            assignment.finishing()
            progress.remove()
        return Ending(lead.answer, status, detail, spoken=frozenset(context.spoken))

    def _opening(self, assignment: Assignment) -> list[tuple[str, str]]:
        prompts = self._settings.prompts
        system = self.system if prompts.system is None else prompts.system
        pairs = list(self._stock_examples(assignment)) if prompts.stock_examples else []
        pairs += [(fill(prompts.task, task=asked), reply) for asked, reply in prompts.examples]
        messages = [("system", system)] if system else []
        for asked, reply in pairs:
            messages += [("user", asked), ("assistant", reply)]
        return messages
