"""The layers of a built-in agent. Each takes a way to work, and gives another."""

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
            if not _NO.match(await thread.ask(seen + fill(prompts.check, task=task), one_line=True, talk=True)):
                break
            await work(thread, fill(prompts.again, task=task), turns)

    return with_plan


def delegating(work: Work, prompts: Prompts, count: int, task: str) -> Work:
    """The lead splits the task, sub-agents work at the same time, and the lead finishes from their reports."""

    async def with_helpers(lead: Thread, message: str, turns: int) -> None:
        lines = (await lead.ask(fill(prompts.split, task=message, count=count), talk=True)).splitlines()
        listed = [line for line in lines if _BULLET.match(line)] or lines  # a list may follow a preamble
        parts = list(dict.fromkeys(filter(None, (_BULLET.sub("", line).strip() for line in listed))))[:count]
        caller, name = lead.call_id, f"sub-{lead.call_id}"

        async def helper(at: int) -> str:
            thread = Thread(lead.desk, f"{name}-{at}", fill(prompts.part, task=task, part=parts[at]), caller)
            with suppress(Overflow):
                await work(thread, thread.task, -(-turns // len(parts)))
            report = " ".join(f"{thread.answer} {f'-> {thread.unread}' if thread.unread else ''}".split())
            return f"- {parts[at]}: {report[:REPORT_CHARACTERS] or '(nothing)'}"

        reports = await each(helper, range(len(parts)), count)
        await work(lead, fill(prompts.merge, task=task, reports="\n".join(reports) or "(nothing)"), turns)

    return with_helpers
