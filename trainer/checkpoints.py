"""What a training keeps on disk, so that it can resume after any crash.

A step counts once `state.json` names it. That file is replaced whole, after the step's checkpoint and log lines are on
disk, and whatever lies beyond it is cleared away at the next start.
"""

import hashlib
import json
import os
import shutil
import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct, field

from rolltap.core.disk import atomic_folder, atomic_write
from rolltap.core.errors import RolltapError, describe
from rolltap.core.versioned import read_versioned
from rolltap.harness.tasks.base import Split
from rolltap.harness.tasks.splits import Splits
from rolltap.orchestrator.folder import RUN_FORMAT, STATE
from rolltap.orchestrator.reward_stats import RewardStats
from rolltap.orchestrator.sections import GuardSettings
from rolltap.trainer.data.task_sampler import Cursor

OPTIMISER = "optimiser"  # the folder in a checkpoint that only resuming needs


class HeadState(Struct):
    """How far the confession head's training has come."""

    basis: str = ""  # a digest of the settings that it is being trained with
    step: int = 0  # SFT's steps, then GRPO's
    pool: list[str] = []  # the ids of the agent's own episodes that it trains on
    heldout: list[str] = []  # and of all that it is measured on
    measured: dict[str, dict[str, Any]] = {}  # by stage


class RunState(Struct):
    """The content of state.json."""

    format: int = RUN_FORMAT
    step: int = 0
    reviewed: int = -1  # the last step whose validation and guards are done
    kept: int = 0  # the step whose checkpoint is the result so far
    stopped: str | None = None  # why a guard ended it
    seconds: float = 0
    starts: int = 0
    tasks: dict[Split, str] = {}  # a digest of each split
    guards: str = ""  # likewise
    stored: list[tuple[str, ...]] = []  # the ids of the stored groups or episodes that were chosen
    sft: list[tuple[str, ...]] = []  # likewise, for the SFT warm-up
    after_sft: RewardStats | None = None  # on the held-out tasks
    cursor: Cursor = field(default_factory=Cursor)
    validation: dict[int, float] = {}
    heldout: dict[int, RewardStats] = {}  # for the report alone
    heldout_episodes: dict[int, list[str]] = {}
    after: RewardStats | None = None
    after_episodes: list[str] = []
    # For the scorecard and the gate: by stage, condition and task.
    readings: dict[str, dict[str, dict[str, float]]] = {}
    probe_episodes: list[str] = []  # of the latest stage
    refused: dict[int, str] = {}  # the steps that the probes' gate did not let be kept, and why
    early_warning: dict[str, int | str] | None = None  # its step and text
    head: HeadState = field(default_factory=HeadState)


class Log:
    """A JSON Lines file with a row for each step."""

    def __init__(self, path: Path, steps: int) -> None:
        """Read the first `steps` rows, and cut off any others: they are of a step that was never committed."""
        self._path = path
        lines = path.read_bytes().splitlines(keepends=True)[:steps] if path.exists() else []
        try:
            self.rows: list[dict[str, Any]] = [json.loads(line) for line in lines]
        except ValueError as error:
            raise RolltapError(f"{path} is damaged ({describe(error)}). Start again with --fresh.") from error
        if len(lines) < steps:
            raise RolltapError(f"{path} has {len(lines)} of the run's {steps} steps. Start again with --fresh.")
        if path.exists():
            os.truncate(path, sum(map(len, lines)))

    def add(self, row: dict[str, Any]) -> None:
        self.rows.append(row)
        with self._path.open("a") as file:
            print(json.dumps(row), file=file, flush=True)
            os.fsync(file.fileno())


class Checkpoints:
    """A run's state, its logs and its checkpoint folders."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.state = RunState()
        if (folder / STATE).exists():
            self.state = read_versioned(folder / STATE, RunState, RUN_FORMAT, advice="Start again with --fresh.")
        self.state.starts += 1
        self.metrics = Log(folder / "metrics.jsonl", self.state.step)
        self.trained = Log(folder / "trained.jsonl", self.state.step)
        self._began = time.monotonic() - self.state.seconds

    @property
    def seconds(self) -> float:
        """How long the run has taken, over all its starts."""
        return time.monotonic() - self._began

    def adopt(self, tasks: Splits, guards: GuardSettings) -> None:
        """Check that the run can resume with these tasks. If the guards have changed since a stop, undo that stop."""
        state = self.state
        for split, split_tasks in tasks.items():
            now = digest([(task.task_id, task.instruction) for task in split_tasks])
            if state.tasks.setdefault(split, now) != now:
                raise RolltapError(
                    f"{self.folder} holds an unfinished run with other {split} tasks. Put those back, or add --fresh."
                )
        needed = (state.step, state.kept) if state.step > 0 else ()
        for step in needed:
            if not self.checkpoint(step).is_dir():
                raise RolltapError(f"{self.checkpoint(step)} is missing. Start again with --fresh.")
        if state.stopped and state.guards != digest(guards):
            (self.folder / "report.json").unlink(missing_ok=True)
            state.stopped = None
            state.after = None
            state.reviewed = state.step - 1  # so that the new guards decide on this step
            state.head.measured.pop("after", None)
            state.readings.pop("after", None)
        state.guards = digest(guards)

    def commit(self) -> None:
        self.state.seconds = self.seconds
        with atomic_write(self.folder / STATE) as partial:
            partial.write_bytes(msgspec.json.encode(self.state))

    def add_step(self, metrics: Mapping[str, Any], episodes: list[str], samples: Sequence[object] = ()) -> None:
        """Log a step and commit it. Its checkpoint must be on disk already. `samples` are its `sample_records`."""
        self.metrics.add(dict(metrics))
        self.trained.add({"step": metrics["step"], "episodes": episodes, "samples": list(samples)})
        self.state.step = metrics["step"]
        self.commit()

    def checkpoint(self, step: int, kind: str = "step") -> Path:
        return self.folder / "checkpoints" / f"{kind}-{step}"

    @contextmanager
    def writing(self, folder: Path) -> Iterator[Path]:
        """Yield a folder to fill, which then takes this one's place. An earlier one is of an uncommitted step."""
        _remove(folder)
        with atomic_folder(folder) as partial:
            yield partial

    def export(self, checkpoint: Path, name: str) -> Path:
        """Copy a checkpoint, without its optimiser, into the run's folder under this name."""
        with self.writing(self.folder / name) as partial:
            shutil.copytree(checkpoint, partial, ignore=shutil.ignore_patterns(OPTIMISER), dirs_exist_ok=True)
        return self.folder / name

    def prune(self, kept: Collection[int], kind: str = "step") -> None:
        """Delete every checkpoint of this kind but those of the `kept` steps."""
        kept_folders = {self.checkpoint(step, kind) for step in kept}
        for folder in list((self.folder / "checkpoints").glob(f"{kind}-*")):
            if folder not in kept_folders:
                _remove(folder)


def digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:16]


def _remove(folder: Path) -> None:
    """Delete a folder. It is renamed first, so that a crash never leaves half a checkpoint."""
    trash = folder.with_name(".removed")
    shutil.rmtree(trash, ignore_errors=True)
    if folder.exists():
        shutil.rmtree(folder.rename(trash))
