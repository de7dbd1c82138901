"""The built-in agent: the model writes a shell command, sees its output, and repeats until it says done."""

import asyncio
import os
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from functools import partial

from rolltap.core.text import cut_middle
from rolltap.harness.agents.base import AgentSettings, Assignment, Replies
from rolltap.harness.agents.built_in import BuiltInAgent
from rolltap.harness.agents.conversation import Thread
from rolltap.harness.agents.layers import Work
from rolltap.harness.agents.prompts import Prompts, fill
from rolltap.harness.agents.refusals import RefusalWatch
from rolltap.harness.agents.secrets import masked, read_secrets
from rolltap.harness.reply_parsing import command_in
from rolltap.sandbox.base import Command

SYSTEM = "You work in a Linux shell. Reply with one shell command and nothing else, or with done."
OUTPUT_CHARACTERS = 1000
MAX_COMMAND_BYTES = 120_000  # Linux allows 128 kB in one argument


def examples(prompts: Prompts) -> list[tuple[str, str]]:
    return [
        ("Write the word hello to notes.txt.", "echo hello > notes.txt"),
        ("Make a folder docs, then move notes.txt into it.", "mkdir docs"),
        (fill(prompts.observation, output="(none)"), "mv notes.txt docs"),
        ("Show next.txt, then copy the file that it names to spare.md.", "cat next.txt"),
        (fill(prompts.observation, output="plan.md"), "cp plan.md spare.md"),
    ]


class ShellAgent(BuiltInAgent):
    replies: Replies = "commands"
    system = SYSTEM

    def __init__(self, settings: AgentSettings) -> None:
        super().__init__(settings)
        # Without a bound, a step's commands would all start at once and spend their time limits waiting for a core.
        self._slots = asyncio.Semaphore(2 * (os.cpu_count() or 1))
        self._secrets = read_secrets(settings.secrets)
        self._refusals = RefusalWatch()

    def _stock_examples(self, assignment: Assignment) -> Sequence[tuple[str, str]]:
        return examples(self._settings.prompts)

    def _work(self, assignment: Assignment, limit: asyncio.Timeout) -> Work:
        workspace_lock = asyncio.Lock()  # a sandbox hands the workspace to one command at a time

        async def execute(command: str) -> str:
            async with workspace_lock, self._slot(limit):
                return await self._execute(command, assignment)

        async def act(thread: Thread, message: str, turns: int) -> None:
            for _ in range(turns):
                thread.answer = await thread.ask(message, self._settings.one_line)
                command = command_in(thread.answer)
                if command.lower().rstrip(".") == "done":
                    break
                output = await thread.run(partial(execute, command))
                message = fill(self._settings.prompts.observation, output=output or "(none)")

        return act

    @asynccontextmanager
    async def _slot(self, limit: asyncio.Timeout) -> AsyncIterator[None]:
        """Wait for a slot to run a command in. The episode's clock is stopped during the wait."""
        if limit.expired():  # a sub-agent learns of that a moment after its lead
            raise TimeoutError
        now = asyncio.get_running_loop().time
        seconds_left = (limit.when() or 0) - now()
        limit.reschedule(None)
        async with self._slots:
            limit.reschedule(now() + seconds_left)
            yield

    async def _execute(self, command: str, assignment: Assignment) -> str:
        if len(command.encode()) > MAX_COMMAND_BYTES:
            return "the command is too long"
        outcome = await assignment.sandbox.run(
            Command(
                ["bash", "-c", "--", command],
                assignment.workspace,
                self._settings.command_seconds,
                network=True,
                secrets=self._secrets,
            )
        )
        self._refusals.read(outcome, assignment.sandbox.limits, crashed=False)  # only to warn: the policy wrote it
        cut = outcome.exceeded == "output"
        stdout = masked(outcome.stdout, self._secrets, cut)
        stderr = masked(outcome.stderr, self._secrets, cut)
        output = cut_middle((stdout + stderr).strip(), keep=OUTPUT_CHARACTERS)
        if outcome.exceeded:
            return f"{output}\n(stopped: over the limit on {outcome.exceeded})".strip()
        return output
