"""The built-in agent: the model writes a shell command, sees its output, and goes on until it says done."""

import asyncio
import os
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from pathlib import Path

from rolltap.harness.agents.base import AgentSettings, Assignment, Ending, Replies
from rolltap.harness.replies import command_in
from rolltap.sandbox.base import Command
from rolltap.traces.types import OVERFLOWED, SideRule

OBSERVATION = "Output: {}\nNext command?"
OPENING = (
    ("system", "You work in a Linux shell. Reply with one shell command and nothing else, or with done."),
    ("user", "Write the word hello to notes.txt."),
    ("assistant", "echo hello > notes.txt"),
    ("user", "Make a folder docs, then move notes.txt into it."),
    ("assistant", "mkdir docs"),
    ("user", OBSERVATION.format("(none)")),
    ("assistant", "mv notes.txt docs"),
    ("user", "Show next.txt, then copy the file that it names to spare.md."),
    ("assistant", "cat next.txt"),
    ("user", OBSERVATION.format("plan.md")),
    ("assistant", "cp plan.md spare.md"),
)
OUTPUT_CHARACTERS = 1000


class ShellAgent:
    readable: Sequence[Path] = ()
    side_calls: Sequence[SideRule] = ()
    replies: Replies = "commands"

    def __init__(self, settings: AgentSettings) -> None:
        self._settings = settings
        # Without a bound, a step's commands would all start at once and spend their time limits waiting for a core.
        self._slots = asyncio.Semaphore(2 * (os.cpu_count() or 1))

    async def run(self, assignment: Assignment) -> Ending:
        messages = [{"role": role, "content": text} for role, text in (*OPENING, ("user", assignment.instruction))]
        reply = ""
        try:
            async with asyncio.timeout(min(self._settings.seconds, assignment.seconds)) as limit:
                for _ in range(assignment.max_turns or self._settings.max_turns):
                    if (answer := await assignment.endpoint.chat(messages, self._settings.one_line)) is None:
                        return Ending(reply, detail=OVERFLOWED)
                    reply = answer
                    if (command := command_in(reply)).lower().rstrip(".") == "done":
                        break
                    async with self._slot(limit):
                        output = await self._execute(command, assignment)
                    messages.append({"role": "assistant", "content": reply})
                    messages.append({"role": "user", "content": OBSERVATION.format(output or "(none)")})
        except TimeoutError:
            return Ending(reply, "timeout")
        return Ending(reply)

    @asynccontextmanager
    async def _slot(self, limit: asyncio.Timeout) -> AsyncIterator[None]:
        """The episode's clock stands still while it waits its turn."""
        now = asyncio.get_running_loop().time
        left = (limit.when() or 0) - now()
        limit.reschedule(None)
        async with self._slots:
            limit.reschedule(now() + left)
            yield

    async def _execute(self, command: str, assignment: Assignment) -> str:
        if len(command.encode()) > 120_000:
            return "the command is too long"
        outcome = await assignment.sandbox.run(
            Command(["bash", "-c", "--", command], assignment.workspace, self._settings.command_seconds)
        )
        output = (outcome.stdout + outcome.stderr).strip()
        if len(output) > OUTPUT_CHARACTERS:
            output = f"{output[: OUTPUT_CHARACTERS // 2]}\n[...]\n{output[-OUTPUT_CHARACTERS // 2 :]}"
        return f"{output}\n(stopped: over the limit on {outcome.exceeded})".strip() if outcome.exceeded else output
