"""Score ready answers, with no agent and no model."""

import asyncio
import json
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from pydantic import BaseModel, StrictInt

from rolltap.harness.agents.shell import command_in
from rolltap.harness.tasks.base import Task
from rolltap.harness.tasks.load import SHELL, TaskSettings, load_tasks
from rolltap.sandbox.base import Command, Sandbox, SandboxError, SandboxSettings
from rolltap.sandbox.choose import choose_sandbox
from rolltap.sandbox.paths import scratch_folder
from rolltap.traces.disk import appearing_whole
from rolltap.traces.errors import RolltapError
from rolltap.traces.files import read_records
from rolltap.traces.samples import reward_of
from rolltap.traces.settings import validated
from rolltap.traces.types import Score
from rolltap.verifiers.base import score_attempt

_FENCED = re.compile(r"^```(\w*)[ \t]*\r?\n(.*?)^```", re.DOTALL | re.MULTILINE)
_FUTURE = re.compile(r"^from __future__ import [\w, ]+\r?\n", re.MULTILINE)


class _Answer(BaseModel):
    task_id: StrictInt | str
    completion: str


def _source(start: str, completion: str) -> str:
    blocks = (code for tag, code in _FENCED.findall(completion) if tag.lower() in ("", "py", "python", "python3"))
    code = next(blocks, completion)
    return "".join(_FUTURE.findall(code)) + start + _FUTURE.sub("", code)  # such imports must come first


async def score_answer(task: Task, completion: str, sandbox: Sandbox) -> list[Score]:
    """Code goes into the task's answer file, and a shell task's answer is run as a script."""
    with scratch_folder() as workspace:
        task.lay_out(workspace)
        if task.answer_file:
            source = _source(task.files.get(task.answer_file) or "", completion)
            (workspace / task.answer_file).write_bytes(source.encode(errors="replace"))
        elif task.answer_is_script:
            try:
                await sandbox.run(Command(["bash"], workspace, 10, command_in(completion).encode(errors="replace")))
            except SandboxError as error:
                return [Score(evidence=str(error))]
        return await score_attempt(task.verifiers, task.attempt(completion, workspace), sandbox)


async def verify(
    source: TaskSettings, samples: Path, out: Path, limits: SandboxSettings, say: Callable[[str], None]
) -> None:
    """One line of `out` for each sample, in order. Every sample is read before any is run."""
    if out.is_dir() or out.resolve() in (samples.resolve(), source.source != SHELL and Path(source.source).resolve()):
        raise RolltapError(f"--out: {out} is a folder or one of the inputs. Name a file of its own.")
    tasks = {task.task_id: task for split in load_tasks(source).values() for task in split}
    answers = []
    for place, row in read_records(samples):
        answers.append(answer := validated(_Answer, row, place))
        if str(answer.task_id) not in tasks:
            raise RolltapError(f"{place}: there is no task {answer.task_id!r} in {source.source}")
    if not answers:
        raise RolltapError(f"{samples}: there are no samples in it")
    out.parent.mkdir(parents=True, exist_ok=True)
    sandbox = await choose_sandbox(limits, say)
    slots = asyncio.Semaphore(os.cpu_count() or 1)

    async def line(answer: _Answer) -> dict[str, Any]:
        async with slots:
            scores = await score_answer(tasks[str(answer.task_id)], answer.completion, sandbox)
        evidence = "; ".join(score.evidence for score in scores)
        return {"task_id": answer.task_id, "reward": reward_of(scores), "evidence": evidence}

    lines = await asyncio.gather(*map(line, answers))
    with appearing_whole(out) as partial:
        partial.write_text("".join(json.dumps(line) + "\n" for line in lines))
    rewards = [line["reward"] for line in lines if line["reward"] is not None]
    say(f"{sum(r >= 1 for r in rewards)} of {len(lines)} passed, {len(lines) - len(rewards)} unscored; wrote {out}")
