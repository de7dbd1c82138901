"""The text of a lesson: what a scored episode was asked, and what it did. Pure functions.

It never holds a verifier's evidence, which would show the policy its hidden tests.
"""

from collections.abc import Sequence

from rolltap.memory.consolidation.passages import shortened
from rolltap.memory.types import Kind, storable
from rolltap.traces.types import Message


def lesson_text(task: str, replies: Sequence[Message]) -> str:
    lines = [f"Task: {task_line(task)}"]
    calls = [f"{call.name}({shortened(call.arguments, 100)})" for reply in replies for call in reply.tool_calls]
    # An agent without tools acts through its replies.
    if steps := calls or [shortened(reply.content, 100) for reply in replies[:-1] if reply.content.strip()]:
        lines.append(f"Steps: {shortened('; '.join(steps), 400)}")
    return storable("\n".join([*lines, f"Answer: {shortened(replies[-1].content, 300)}"]))


def task_line(task: str) -> str:
    return shortened(task, 400)


def embedded_part(kind: Kind, text: str) -> str:
    """A lesson is found by its task."""
    return text.partition("\n")[0].removeprefix("Task: ") if kind == "lesson" else text
