"""The layers of a built-in agent: planning and sub-agents. Each wraps a `Work`, and returns another."""

import math
import re
from collections.abc import Awaitable, Callable
from contextlib import suppress

from rolltap.harness.agents.conversation import Overflow, Thread
from rolltap.harness.agents.prompts import Prompts, fill
from rolltap.harness.scoring import each

Work = Callable[[Thread, str, int], Awaitable[None]]
"""Works on the thread's task, from this message, in so many turns. The result is the thread's `answer`."""

REPORT_CHARACTERS = 1000

_BULLET = re.compile(r"^\s*([-*•]|\d+[.)])\s+")
_NO = re.compile(r"\W*no\b", re.IGNORECASE)


def planned(work: Work, prompts: Prompts, checks: int) -> Work:
    """Plan, act, and check. A check that says no starts another round of acting."""

    async def with_plan(thread: Thread, _: str, turns: int) -> None:
        task = thread.task
        plan = await thread.ask(fill(prompts.plan, task=task), talk=True)
        thread.task = f"{task}\n\nYour plan:\n{plan}"
        await work(thread, fill(prompts.act, task=task), turns)
        for _round in range(checks):
            seen = "" if thread.unread is None else f"Output: {thread.unread or '(none)'}\n"
            verdict = await thread.ask(seen + fill(prompts.check, task=task), one_line=True, talk=True)
            if not _NO.match(verdict):
                break
            await work(thread, fill(prompts.again, task=task), turns)

    return with_plan


def delegating(work: Work, prompts: Prompts, count: int, task: str) -> Work:
    """Have the lead split the task, sub-agents work at the same time, and the lead finish from their reports."""

    async def with_sub_agents(lead: Thread, message: str, turns: int) -> None:
        reply = await lead.ask(fill(prompts.split, task=message, count=count), talk=True)
        parts = _listed_parts(reply)[:count]
        caller = lead.call_id

        async def sub_agent(index: int) -> str:
            own_task = fill(prompts.part, task=task, part=parts[index])
            thread = Thread(lead.context, name=f"sub-{caller}-{index}", task=own_task, caller=caller)
            with suppress(Overflow):
                await work(thread, own_task, math.ceil(turns / len(parts)))
            result = f"{thread.answer} -> {thread.unread}" if thread.unread else thread.answer
            report = " ".join(result.split())[:REPORT_CHARACTERS]
            return f"- {parts[index]}: {report or '(nothing)'}"

        reports = await each(sub_agent, range(len(parts)), at_once=count)
        await work(lead, fill(prompts.merge, task=task, reports="\n".join(reports) or "(nothing)"), turns)

    return with_sub_agents


def _listed_parts(reply: str) -> list[str]:
    """Read the distinct items of a list, or else the reply's lines."""
    lines = reply.splitlines()
    listed = [line for line in lines if _BULLET.match(line)] or lines  # a list may follow a preamble
    parts = [_BULLET.sub("", line).strip() for line in listed]
    return list(dict.fromkeys(part for part in parts if part))
