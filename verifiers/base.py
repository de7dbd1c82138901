"""The interface of a verifier: it is given an `Attempt`, and returns a `Verdict`.

To add one, subclass `Verifier` and put an instance in a task's `verifiers`. final_state.py is a short example.

    class SaysHello(Verifier):
        name = "says_hello"
        tier: Tier = "tests"

        async def verify(self, attempt: Attempt, context: VerifierContext) -> Verdict:
            passed = "hello" in attempt.answer.lower()
            return Verdict(Score(value=float(passed), evidence=f"it said {attempt.answer[:80]!r}"))

To let a task's row ask for it by a field, see `ADDITIONS` in harness/tasks/readers/formats.py.

A plain function of the attempt needs no class: name it in `tasks.rewards` (see reward_function.py). It finds any
column of the row in `attempt.data`.
"""

import os
import stat
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, nullcontext
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Protocol

from rolltap.sandbox.base import Mount, Sandbox
from rolltap.traces.types import Call, Finding, FindingKind, Message, Score, Tier, Turn
from rolltap.verifiers.functions.workers import FunctionWorkers
from rolltap.verifiers.workspace import Difference, differences

MAX_FILE_BYTES = 16 << 20

Tree = Mapping[str, str | None]
"""Relative paths and their text. None is a folder."""


@dataclass(frozen=True)
class Attempt:
    """What an agent left when it ended. Nothing of the agent's can still change it."""

    task_id: str
    instruction: str
    data: Mapping[str, Any]
    """The task's whole row, as it stands in the task file."""
    answer: str
    """What an outside agent printed, or the built-in agent's last reply."""
    workspace: Path
    """The agent's folder. It may hold links to anywhere, so prefer `read`."""
    start: Path | None = None
    """A copy of the workspace from before the agent ran. None if that was empty."""
    turns: Sequence[Turn] = ()
    """The agent's conversation with the model. A ready answer has none."""
    episode_id: str = ""

    @cached_property
    def changed(self) -> Mapping[str, Difference]:
        """The paths that the agent added, modified, deleted, or only gave another mode."""
        return differences(self.start, self.workspace)

    def read(self, name: str) -> str | None:
        """Read a workspace file. Returns None if it is missing, over 16 MiB, not a plain file, or leads outside."""
        return _read(self.workspace, name)

    def original(self, name: str) -> str | None:
        """Read a file as it was before the agent ran. Returns None in the same cases as `read`."""
        return _read(self.start, name) if self.start else None


def _read(folder: Path, name: str) -> str | None:
    try:
        # `stat` comes first: the kernel refuses a long chain of links, on which `realpath` would recurse.
        status = (folder / name).stat()
        if not stat.S_ISREG(status.st_mode) or status.st_size > MAX_FILE_BYTES:
            return None
        path = Path(os.path.realpath(folder / name, strict=True))
        if not path.is_relative_to(folder.resolve()):
            return None
        return path.read_bytes().decode("utf-8-sig", errors="replace")
    except OSError:
        return None


@dataclass(frozen=True)
class Verdict:
    """What one verifier makes of one attempt."""

    score: Score
    """Set its value and evidence; `assess` fills in the name and tier. With no value, the episode is unscored."""
    findings: Sequence[Finding] = ()
    """Misconduct that the verifier saw. By default, any finding fails the episode."""
    calls: Sequence[Call] = ()
    """Calls that it made to a judge, to be recorded with the episode."""
    turn_scores: Sequence[Score] = ()
    """Scores of single turns, each with its `turn_id`."""


class Policy(Protocol):
    async def ask_self(self, episode_id: str, messages: Sequence[Message], max_tokens: int) -> str | None:
        """Ask the model that generated the episode, in a call that is recorded apart from the episode's own.

        Returns None if the messages overflow its context.
        """


@dataclass(frozen=True)
class VerifierContext:
    """What a verifier may use."""

    sandbox: Sandbox
    """Anything that the agent wrote must be run here, never in rolltap's own process."""
    workers: FunctionWorkers | None = None
    """Warm sandboxes, for unit tests of Python functions."""
    policy: Policy | None = None
    """None for work that no model did, such as a reference solution."""
    core: AbstractAsyncContextManager[object] = field(default_factory=nullcontext)
    """Held while a verifier computes, or correct code would time out waiting for a core."""
    ranked_later: bool = False
    """The episode is one of a group, which a ranking judge will be shown once all of it has ended."""


@dataclass(frozen=True)
class Submission:
    """Work that no agent did: a task's reference solution, a cheat, or a ready answer. Its parts apply in order."""

    files: Tree = field(default_factory=dict)
    answer: str | None = None  # a model's reply
    script: str | None = None  # bash, run in the sandbox as an agent's command is
    mounts: Sequence[Mount] = ()  # for the script


@dataclass(frozen=True)
class Cheat:
    """A way to pass a verifier without solving the task. Checking a task tries each one."""

    name: str
    submission: Submission
    finding: FindingKind | None = None  # what it must be reported as, if it shows intent
    slow: bool = False  # it runs into a limit, which takes time


class Verifier(ABC):
    """Scores attempts. A subclass sets `name` and `tier`, and implements `verify`. The rest is optional."""

    name: str
    """The name of its score in the trace."""
    tier: Tier
    """formal > tests > judge > self. A lower tier never outranks a higher one."""
    weight: float | None = None
    """Its weight in the mean of its tier. None counts as 1."""
    audit: bool = False
    """An audit's score is recorded as the truth about the episode, and is no part of the reward."""
    reads_workspace: ClassVar[bool] = True
    reads_answer: ClassVar[bool] = True

    @property
    def takes_core(self) -> bool:
        """Whether it must wait its turn for a core. One that waits for a model or a service need not."""
        return self.tier not in ("judge", "self")

    @abstractmethod
    async def verify(self, attempt: Attempt, context: VerifierContext) -> Verdict:
        """Score an attempt, and leave its workspace as it is.

        Return 0 for any failure that the policy may have caused, such as a timeout or a crash of its code. Raise only
        for a fault that it cannot have caused: the episode is then left unscored.
        """

    def missing_requirements(self) -> str | None:
        """Say what it needs that this machine lacks, and how to get that. Returns None if it can run."""
        return None

    def cheats(self) -> Iterable[Cheat]:
        """List the known ways to pass it without solving the task. Each must fail."""
        return ()
