"""The smallest agent: one call, whose reply is the answer."""

import asyncio
from collections.abc import Sequence
from pathlib import Path

from rolltap.harness.agents.base import AgentSettings, Assignment, Ending, Replies
from rolltap.traces.types import OVERFLOWED, SideRule


class AnswerAgent:
    readable: Sequence[Path] = ()
    side_calls: Sequence[SideRule] = ()
    replies: Replies = "answers"

    def __init__(self, settings: AgentSettings) -> None:
        self._settings = settings

    async def run(self, assignment: Assignment) -> Ending:
        texts = [*(text for example in assignment.examples for text in example), assignment.instruction]
        messages = [{"role": "assistant" if at % 2 else "user", "content": text} for at, text in enumerate(texts)]
        try:
            async with asyncio.timeout(min(self._settings.seconds, assignment.seconds)):
                reply = await assignment.endpoint.chat(messages, self._settings.one_line)
        except TimeoutError:
            return Ending("", "timeout")
        return Ending("", detail=OVERFLOWED) if reply is None else Ending(reply)
