"""The built-in agent: the model writes a shell command, sees its output, and goes on until it says done."""

import asyncio
import os
import re
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from pathlib import Path

from rolltap.harness.agents.base import AgentSettings, Assignment, Ending
from rolltap.harness.client import Endpoint, GatewayError
from rolltap.sandbox.base import Command
from rolltap.traces.types import SideRule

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

_FENCED = re.compile(r"^```\w*\n(.*?)(?:^```|\Z)", re.DOTALL | re.MULTILINE)


def command_in(reply: str) -> str:
    """The first fenced block if there is one, and otherwise the whole reply."""
    fenced = _FENCED.search(reply)
    return (fenced[1] if fenced else reply).strip().removeprefix("$ ").replace("\0", "")


class ShellAgent:
    readable: Sequence[Path] = ()
    side_calls: Sequence[SideRule] = ()

    def __init__(self, settings: AgentSettings) -> None:
        self._settings = settings
        # Without a bound, a step's commands would all start at once and spend their time limits waiting for a core.
        self._slots = asyncio.Semaphore(2 * (os.cpu_count() or 1))

    async def run(self, assignment: Assignment) -> Ending:
        messages = [{"role": role, "content": text} for role, text in (*OPENING, ("user", assignment.instruction))]
        reply = ""
        try:
            async with asyncio.timeout(self._settings.seconds) as limit:
                for _ in range(assignment.max_turns or self._settings.max_turns):
                    if (answer := await self._ask(assignment.endpoint, messages)) is None:
                        return Ending(reply, detail="the context window is full")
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

    async def _ask(self, endpoint: Endpoint, messages: list[dict[str, str]]) -> str | None:
        body = {"model": "policy", "messages": messages, "stop": ["\n"] if self._settings.one_line else None}
        async with endpoint.http.post(
            f"{endpoint.base_url}/chat/completions", json=body, headers=endpoint.headers
        ) as r:
            answer = await r.json()
        if "error" not in answer:
            return str(answer["choices"][0]["message"]["content"])
        if answer["error"]["code"] == "context_length_exceeded":
            return None
        raise GatewayError(answer["error"]["message"])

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
