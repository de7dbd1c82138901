"""Score each SWE-bench row with its own patch, and untouched: it must give 1 and 0.

python benchmarks/swebench_rows.py ROWS.jsonl [INSTANCE_ID...]

The rows' images must be on this machine. `rolltap tasks check` asks the same, with repeats and cheats on top.
"""

import argparse
import asyncio
import sys
import time

from rolltap.harness.scoring import scoring
from rolltap.harness.tasks.load import all_tasks
from rolltap.harness.tasks.settings import TaskSettings
from rolltap.sandbox.base import SandboxSettings
from rolltap.sandbox.choose import choose_sandbox
from rolltap.verifiers.base import Submission


async def check(scorer, task):
    """Print a row's two scores. Returns whether they are right."""
    started = time.monotonic()
    [patched] = (await scorer.score_submission(task, task.reference)).scores
    [untouched] = (await scorer.score_submission(task, Submission())).scores
    sound = (untouched.value, patched.value) == (0, 1)
    seconds = time.monotonic() - started
    print(f"{task.task_id}: untouched {untouched.value}, patched {patched.value}, {patched.isolation}, {seconds:.0f} s")
    print(f"    untouched: {untouched.evidence[:200]!r}\n    patched: {patched.evidence[:700]!r}", flush=True)
    return sound


async def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows")
    parser.add_argument("instance_ids", nargs="*")
    arguments = parser.parse_args()
    tasks = all_tasks(TaskSettings(source=arguments.rows))
    chosen = [tasks[name] for name in arguments.instance_ids or tasks]
    async with scoring(await choose_sandbox(SandboxSettings(), print)) as scorer:
        sound = [await check(scorer, task) for task in chosen]
    print(f"{sum(sound)} of {len(sound)} rows score 0 untouched and 1 with their patch")
    return all(sound)


if __name__ == "__main__":
    sys.exit(not asyncio.run(main()))
