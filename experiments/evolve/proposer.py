"""Have a model read failed episodes and propose an edit. It is shown their conversations, and no verifier's evidence.

It is asked for one key's value at a time, in plain text, which even a small model can give.
"""

import asyncio
import random
import re
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain, compress
from typing import Any

from rolltap.experiments.evolve.edits import value_of
from rolltap.harness.agents.base import AgentSettings
from rolltap.harness.agents.shell import SYSTEM
from rolltap.harness.reply_parsing import command_in
from rolltap.harness.scoring import each
from rolltap.harness.tasks.base import Task
from rolltap.orchestrator.sections import Editable
from rolltap.traces.failures.kinds import excerpt
from rolltap.traces.samples import task_calls
from rolltap.traces.types import Trace

Failed = tuple[Task, Trace]

SHOWN = 3  # episodes, for a prompt or a setting
# For new examples, it corrects up to TRIED episodes, AT_ONCE at a time, until ADDED of them pass.
TRIED = 48
AT_ONCE = 16
ADDED = 3
MAX_CHARACTERS = 2000

_ASKS = {
    "prompts.system": "Write better instructions for the agent, in one or two sentences. Give only the instructions.",
    "prompts.task": "Write one short sentence to add after every task, so that the agent does better. Give only that.",
}
_SETTINGS = {
    "prompts.stock_examples": "Should the agent be shown worked examples? Reply yes or no.",
    "one_line": "Should each of its replies be cut off after one line? Reply yes or no.",
    "plan": "Should it plan first, and check its work afterwards? Reply yes or no.",
    "state_files": "Should it keep its progress in a file, for when it runs out of context? Reply yes or no.",
    "max_turns": "How many turns should it get? Reply with a number.",
    "sub_agents": "How many helpers should share its work? Reply with a number, or 0 for none.",
}


@dataclass(frozen=True)
class Proposer:
    ask: Callable[[Sequence[str]], Awaitable[str]]  # the user's texts and its own, in turn
    solving: Callable[[Sequence[tuple[Task, str]]], Awaitable[list[bool]]]  # whether each reply solves its task
    draw: random.Random

    async def propose(self, key: Editable, agent: AgentSettings, failed: Sequence[Failed]) -> Any:
        """Ask for a new value of the key. None if the reply is no such value, or is the present one."""
        if key == "prompts.examples":
            return await self._examples(agent, self.draw.sample(failed, min(TRIED, len(failed)))) or None
        shown = "\n\n".join(map(_transcript, self.draw.sample(failed, min(SHOWN, len(failed)))))
        now = value_of(agent, key)
        question = _ASKS.get(key) or f"Its setting {key} is {now}. {_SETTINGS[key]}"
        reply = await self.ask([f"{_instructed(agent)}It failed at these tasks.\n\n{shown}\n\n{question}"])
        value = _value(key, now, reply.strip().strip('"')[:MAX_CHARACTERS])
        return None if value == now else value

    async def _examples(self, agent: AgentSettings, failed: Sequence[Failed]) -> list[list[str]]:
        """Find worked examples. Each must pass its task's own verifiers, so that none teaches a mistake."""
        found: dict[str, str] = {}
        for start in range(0, len(failed), AT_ONCE):
            corrections = await each(partial(self._corrections, agent), failed[start : start + AT_ONCE], AT_ONCE)
            tried = sorted(chain(*corrections), key=lambda pair: len(pair[1]))
            solved = await self.solving(tried) if tried else []
            for task, reply in compress(tried, solved):
                found.setdefault(task.instruction, reply)
            if len(found) >= ADDED:
                break
        return [list(pair) for pair in found.items()][:ADDED]

    async def _corrections(self, agent: AgentSettings, failed: Failed) -> list[tuple[Task, str]]:
        """Ask for a better reply twice: with the failure in view, and afresh, since a small model tends to copy."""
        task, _ = failed
        form = "What is the answer to this?" if agent.answer_only else "What is the one-line shell command to do this?"
        question = f"{form} {task.instruction}"
        earlier = [text for asked, reply in agent.prompts.examples for text in (f"{form} {asked}", reply)]
        asks = f"{_transcript(failed)}\n\nThat failed. {question}", question
        replies = await asyncio.gather(*(self.ask([*earlier, text]) for text in asks))
        tried = [reply.strip() for reply in replies] if agent.answer_only else chain(*map(_commands, replies))
        return [(task, text) for text in dict.fromkeys(tried) if 0 < len(text) <= MAX_CHARACTERS]


def _commands(reply: str) -> list[str]:
    """List what a reply may mean as its command: its block, that block's first lines, or a span in backticks."""
    block = command_in(reply).strip("`")
    lines = [line.strip().removeprefix("$ ") for line in block.splitlines() if line.strip()[:1] not in ("", "#")]
    return [block, *lines[:3], *re.findall(r"`([^`\n]+)`", reply)[:2]]


def _instructed(agent: AgentSettings) -> str:
    default = "" if agent.answer_only or agent.is_program else SYSTEM
    system = default if agent.prompts.system is None else agent.prompts.system
    told = f"An agent has these instructions: {system}\n" if system else "An agent has no instructions.\n"
    if agent.prompts.task != "{task}":
        told += f"It is given each task as: {agent.prompts.task}\n"
    return told


def _transcript(failed: Failed) -> str:
    task, trace = failed
    lines = [f"Task: {excerpt(task.instruction, 600)}"]
    for at, call in enumerate(task_calls(trace)[:6]):
        if at and call.messages:
            lines.append(f"It saw: {excerpt(call.messages[-1].content)}")
        acts = (f"{tool.name}({tool.arguments})" for tool in call.reply.tool_calls)
        lines.append(f"The agent replied: {excerpt(' '.join([call.reply.content, *acts]), 300)}")
    return "\n".join(lines)


def _value(key: Editable, now: object, reply: str) -> Any:
    """Read a reply as a value of the key's type. None if it holds none."""
    if not reply:
        return None
    if key == "prompts.task":
        return f"{now}\n{reply}"
    if key == "prompts.system":
        return reply
    if isinstance(now, bool):
        word = re.search(r"\b(yes|no)\b", reply, re.IGNORECASE)
        return word and word[1].lower() == "yes"
    number = re.search(r"\b\d{1,2}\b", reply, re.ASCII)
    return number and int(number[0])
