"""The smallest agent: one call, whose reply is the answer."""

import asyncio
from collections.abc import Sequence

from rolltap.harness.agents.base import Assignment, Replies
from rolltap.harness.agents.built_in import BuiltInAgent
from rolltap.harness.agents.conversation import Thread
from rolltap.harness.agents.layers import Work


class AnswerAgent(BuiltInAgent):
    replies: Replies = "answers"

    def _stock_examples(self, assignment: Assignment) -> Sequence[tuple[str, str]]:
        return assignment.examples

    def _work(self, assignment: Assignment, limit: asyncio.Timeout) -> Work:
        async def answer(thread: Thread, message: str, _turns: int) -> None:
            thread.answer = await thread.ask(message, self._settings.one_line, talk=not thread.is_lead)

        return answer
