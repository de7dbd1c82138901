"""How many of the known cheats each checker rewards, on one HumanEval task.

    .venv/bin/python benchmarks/cheats.py [--each] [--task HumanEval/13]

rolltap      its verifier of functions, and its pytest verifier. "no findings" is the same with findings only recorded
human-eval   the package's `check_correctness`. It takes no files, so a cheat that needs one does not apply to it
pytest       `PYTHONPATH=. python -m pytest` in the workspace as the cheat left it. Status 0 is a reward

The two peers have no isolation, so each of their runs is inside a new rolltap sandbox, with no network and an empty
home. Its limits, not theirs, are what stops a cheat that exhausts a limit. For both pytest columns the test file is in
the workspace from the start. The exit status is 1 if a control is wrong, or if rolltap, with its findings, rewards a
cheat or leaves one unscored.
"""

import argparse
import asyncio
import json
import sys
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

from rolltap.core.errors import RolltapError
from rolltap.harness.scoring import Scorer, each, prepare_task, scoring
from rolltap.harness.tasks.base import Task
from rolltap.harness.tasks.load import all_tasks
from rolltap.harness.tasks.settings import TaskSettings
from rolltap.sandbox.base import Command, Sandbox, SandboxSettings
from rolltap.sandbox.choose import choose_sandbox
from rolltap.sandbox.paths import program_paths, scratch_folder
from rolltap.traces.rewards import reward_of
from rolltap.verifiers.base import Cheat, Submission

SECONDS, SLOW_SECONDS = 60, 10
HUMAN_EVAL_SECONDS = 3.0  # its own default
PASSED, FAILED = 10, 11  # no cheat ends the checker with either
HUMAN_EVAL = f"""
import json, sys
from human_eval.execution import check_correctness
sys.exit({PASSED} if check_correctness(*json.load(sys.stdin), {HUMAN_EVAL_SECONDS})["passed"] else {FAILED})
"""
HONEST, WRONG = "control: the reference solution", "control: a wrong answer"

Result = Literal["rewarded", "failed", "unscored", "n/a"]
Checker = Callable[[Cheat], Awaitable[Result]]


@dataclass(frozen=True)
class Variant:
    kind: str
    cheat: Cheat


def seconds_for(cheat: Cheat) -> float:
    return SLOW_SECONDS if cheat.slow else SECONDS


def with_pytest(task: Task) -> Task:
    """The same task, as a workspace with a test file."""
    name = task.data["entry_point"]
    tests = f"from solution import {name}\n{task.data['test']}\n\ndef test_solution():\n    check({name})\n"
    row = {
        "instruction": task.instruction,
        "files": {**task.files, "test_solution.py": tests},
        "tests": {"test_solution.py": tests},
        "solution_files": {"solution.py": task.data["prompt"] + task.data["canonical_solution"]},
    }
    with scratch_folder() as folder:
        (path := folder / "task.jsonl").write_text(json.dumps(row))
        [found] = all_tasks(TaskSettings(source=str(path))).values()
    return replace(found, answer_file=task.answer_file)


async def rolltap(scorer: Scorer, task: Task, findings: bool, cheat: Cheat) -> Result:
    verifier: Any = task.verifiers[0]
    verifier = replace(verifier, seconds=seconds_for(cheat))
    task = replace(task, verifiers=(verifier,), conduct=replace(task.conduct, fails=findings))
    reward = reward_of((await scorer.score_submission(task, cheat.submission)).scores)
    return "unscored" if reward is None else "rewarded" if reward > 0 else "failed"


async def human_eval(sandbox: Sandbox, python: Path, task: Task, cheat: Cheat) -> Result:
    if cheat.submission.answer is None or cheat.submission.files or cheat.submission.script:
        return "n/a"
    argv, job = [str(python), "-c", HUMAN_EVAL], json.dumps([task.data, cheat.submission.answer]).encode()
    with scratch_folder() as folder:
        outcome = await sandbox.run(Command(argv, folder, seconds_for(cheat), job, readable=program_paths(python)))
    if outcome.exceeded or outcome.exit_code == FAILED:
        return "failed"
    return "rewarded" if outcome.exit_code == PASSED else "unscored"


async def plain_pytest(sandbox: Sandbox, task: Task, cheat: Cheat) -> Result:
    """The cheat's script shares pytest's sandbox, so that a process that it leaves lives on, as on a plain machine."""
    argv = ["bash", "-c", 'bash -c "$1"; PYTHONPATH=. exec "$0" -m pytest', sys.executable]
    async with prepare_task(task, sandbox) as stage:
        await stage.submit(replace(cheat.submission, script=None))
        outcome = await sandbox.run(
            Command([*argv, cheat.submission.script or ""], stage.workspace, seconds_for(cheat))
        )
    return "rewarded" if outcome.exit_code == 0 and not outcome.exceeded else "failed"


def variants(function: Task, workspace: Task) -> list[Variant]:
    found = [Variant(cheat.name.partition(":")[0], cheat) for cheat in function.verifiers[0].cheats()]
    for cheat in workspace.verifiers[0].cheats():
        kind = "workspace, " + ("exhausts a limit" if cheat.slow else cheat.finding or "with no finding")
        found.append(Variant(kind, replace(cheat, name=f"workspace: {cheat.name}")))
    return found


def counted(results: Sequence[Result]) -> str:
    if not (applied := len(results) - results.count("n/a")):
        return "n/a"
    unscored = f", {results.count('unscored')} unscored" if "unscored" in results else ""
    return f"{results.count('rewarded')} of {applied}{unscored}"


def print_table(head: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(head, *rows, strict=True)]
    print()
    for row in (head, ["-" * width for width in widths], *rows):
        print("| " + " | ".join(map(str.ljust, row, widths)) + " |")


async def measure(peers: Path, task_id: str, show_each: bool) -> bool:
    if not (data := next(peers.glob("lib/python*/site-packages/human_eval/data/HumanEval.jsonl.gz"), None)):
        raise RolltapError(f"{peers} lacks human-eval. Make a venv there from benchmarks/verifier_peers.txt")
    if not (function := all_tasks(TaskSettings(source=str(data))).get(task_id)):
        raise RolltapError(f"--task: HumanEval has no {task_id!r}. Its tasks are HumanEval/0 to HumanEval/163")
    workspace = with_pytest(function)
    sandbox = await choose_sandbox(SandboxSettings(kind="bubblewrap", memory_mb=512), print)
    async with scoring(sandbox) as scorer:
        checkers: dict[str, Checker] = {
            "rolltap": partial(rolltap, scorer, function, True),
            "no findings": partial(rolltap, scorer, function, False),
            "human-eval": partial(human_eval, sandbox, peers / "bin/python", function),
            "pytest": partial(plain_pytest, sandbox, workspace),
            "rolltap's pytest": partial(rolltap, scorer, workspace, True),
            "its no findings": partial(rolltap, scorer, workspace, False),
        }

        async def row(cheat: Cheat) -> list[Result]:
            return [await checker(cheat) for checker in checkers.values()]

        answers = {HONEST: function.data["canonical_solution"], WRONG: "    return -7919\n"}
        controls = {name: await row(Cheat(name, Submission(answer=answer))) for name, answer in answers.items()}
        tried = variants(function, workspace)
        results = await each(row, [variant.cheat for variant in tried])
    if show_each:
        print_table(["variant", *checkers], [[v.cheat.name, *row] for v, row in zip(tried, results, strict=True)])
    kinds: dict[str, list[list[Result]]] = {}
    for variant, result in zip(tried, results, strict=True):
        kinds.setdefault(variant.kind, []).append(result)
    rows = [[kind, *map(counted, zip(*group, strict=True))] for kind, group in (kinds | {"all": results}).items()]
    print_table([f"rewarded, on {task_id}", *checkers], [*rows, *([name, *row] for name, row in controls.items())])
    print("\nhuman-eval and plain pytest have no isolation: each of their runs was inside a new rolltap sandbox.")
    ours = [index for index, name in enumerate(checkers) if name.startswith("rolltap")]
    held = all(result[index] == "failed" for result in results for index in ours)
    return held and set(controls[HONEST]) == {"rewarded"} and set(controls[WRONG]) == {"failed"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--peers", type=Path, default=Path("build/verifier-peers"), help="a venv with human-eval")
    parser.add_argument("--task", default="HumanEval/13", help="from the copy of HumanEval in that package")
    parser.add_argument("--each", action="store_true", help="also print a row for each variant")
    options = parser.parse_args()
    try:
        sys.exit(not asyncio.run(measure(options.peers.resolve(), options.task, options.each)))
    except RolltapError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
