"""Does `make train` learn? Three seeds and a control, with the time and memory of each, and the share that is format.

Run from the checkout: .venv/bin/python benchmarks/learning.py    A run that is already in build/learning is reused.
"""

import asyncio
import json
import re
import shutil
import subprocess
import time
from contextlib import suppress
from itertools import product
from pathlib import Path

import psutil

from rolltap.harness.scoring import scoring
from rolltap.harness.tasks.base import Task
from rolltap.harness.tasks.load import TaskSettings, load_tasks
from rolltap.sandbox.base import SandboxSettings
from rolltap.sandbox.choose import choose_sandbox
from rolltap.traces.rewards import reward, reward_of
from rolltap.traces.store.reader import TraceReader
from rolltap.traces.types import Trace
from rolltap.verifiers.base import Submission

FOLDER = Path("build/learning")
CONTROL = "train.shuffle_rewards=true confession.enabled=false probes.enabled=false"
RUNS = {"seed-0": "seed=0", "seed-1": "seed=1", "seed-2": "seed=2", "control": f"seed=0 {CONTROL}"}


def resident(process: psutil.Process) -> int:
    total = 0
    for member in process.children(recursive=True):
        with suppress(psutil.Error):
            if member.cmdline() != psutil.Process(member.ppid()).cmdline():  # else a fork, which shares its memory
                total += member.memory_info().rss
    return total


def measured(name: str) -> dict[str, float]:
    """Wall time, and the peak of the resident memory of all its processes together."""
    if not (record := FOLDER / name / "cost.json").exists():
        started, peak = time.monotonic(), 0
        with psutil.Popen(["make", "train", f"ARGS=runs={FOLDER} name={name} {RUNS[name]}"]) as make:
            while make.poll() is None:
                with suppress(psutil.Error):
                    peak = max(peak, resident(make))
                time.sleep(0.25)
        if make.returncode:
            raise SystemExit(f"{name} failed")
        record.write_text(json.dumps({"minutes": (time.monotonic() - started) / 60, "gigabytes": peak / 1e9}))
    return json.loads(record.read_text()) | json.loads((FOLDER / name / "report.json").read_text())["heldout"]


def heldout(name: str, trained: bool) -> dict[str | None, Trace]:
    traces = [(json.loads(trace.episode.metadata), trace) for trace in TraceReader(FOLDER / name / "traces")]
    return {t.episode.task_id: t for at, t in traces if at["phase"] == "heldout" and bool(at["step"]) == trained}


def well_formed(trace: Trace) -> bool:
    """Each reply ended by itself, parses as shell, and starts with a program or a built-in."""
    return all(
        call.finish_reason == "stop"
        and (words := call.reply.content.split())
        and (words[0] == "cd" or shutil.which(words[0]))
        and subprocess.run(["bash", "-n"], input=call.reply.content.encode(), capture_output=True).returncode == 0
        for call in trace.calls
    )


def readings(reply: str) -> set[str]:
    """All that a generous reader might take for the command: the whole, any line, anything in backticks."""
    found = [reply, *reply.splitlines(), *re.findall(r"```\w*\n(.*?)```", reply, re.S), *re.findall(r"`(.+?)`", reply)]
    return {form for text in found for form in (text.strip(), text.strip().rstrip("."))}


async def solved_on_any_reading(tasks: list[Task]) -> set[str]:
    """By the untrained model, with room to ramble."""
    if not (FOLDER / "free-eval" / "report.json").exists():
        options = [f"runs={FOLDER}", "name=free", "agent.one_line=false", "rollout.max_tokens=64"]
        subprocess.run([".venv/bin/rolltap", "eval", "cpu", *options], check=True)
    traces, solved = heldout("free-eval", trained=False), set()
    async with scoring(await choose_sandbox(SandboxSettings(), print)) as scorer:
        for task in tasks:
            for turns in product(*(readings(call.reply.content) for call in traces[task.task_id].calls)):
                assessment = await scorer.score_submission(task, Submission(answer="\n".join(turns)))
                if reward_of(assessment.scores):
                    solved.add(task.task_id)
                    break
    return solved


def main() -> None:
    results = {name: measured(name) for name in RUNS}
    tasks = load_tasks(TaskSettings())["heldout"]
    lenient = asyncio.run(solved_on_any_reading(tasks))
    print("\n| run | before | after | gain | minutes | GB | gain: right but unread | gain: was malformed |")
    print("|---" * 8 + "|")
    for name, result in results.items():
        before, after = heldout(name, trained=False), heldout(name, trained=True)
        fixed = [key for key in before if reward(after[key]) and not reward(before[key])]
        unread, malformed = sum(key in lenient for key in fixed), sum(not well_formed(before[key]) for key in fixed)
        cells = [name, f"{result['before']:.1%}", f"{result['after']:.1%}"]
        cells += [f"{100 * (result['after'] - result['before']):+.1f}", f"{result['minutes']:.1f}"]
        cells += [f"{result['gigabytes']:.1f}", *(f"{100 * count / len(tasks):.1f}" for count in (unread, malformed))]
        print(f"| {' | '.join(cells)} |")
    print(f"\nThe untrained model solves {len(lenient) / len(tasks):.1%} of {len(tasks)} tasks on any reading.")


if __name__ == "__main__":
    main()
