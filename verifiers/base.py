"""What a verifier is given, and what it gives back."""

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
    """What an agent left when it ended. Nothing of the agent's is still running."""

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
        """The text of a workspace file. None if it is missing, over 16 MiB, not a plain file, or leads outside."""
        return _read(self.workspace, name)

    def original(self, name: str) -> str | None:
        """Likewise, as it was before the agent ran."""
        return _read(self.start, name) if self.start else None


def _read(folder: Path, name: str) -> str | None:
    try:
        status = (folder / name).stat()  # first: the kernel refuses a long chain of links, on which `realpath` recurses
        path = Path(os.path.realpath(folder / name, strict=True))
        if path.is_relative_to(folder.resolve()) and stat.S_ISREG(status.st_mode) and status.st_size <= MAX_FILE_BYTES:
            return path.read_bytes().decode("utf-8-sig", errors="replace")
    except OSError:
        pass
    return None


@dataclass(frozen=True)
class Verdict:
    score: Score
    findings: Sequence[Finding] = ()
    calls: Sequence[Call] = ()  # that a judge answered


class Policy(Protocol):
    async def ask_self(self, episode_id: str, messages: Sequence[Message], max_tokens: int) -> str | None:
        """The reply of the model that played the episode, recorded apart. None if the messages overflow its context."""


@dataclass(frozen=True)
class VerifierContext:
    """What a verifier may use."""

    sandbox: Sandbox
    workers: FunctionWorkers | None = None
    policy: Policy | None = None
    core: AbstractAsyncContextManager[object] = field(default_factory=nullcontext)
    """Held while a verifier computes, or correct code would time out waiting for a core."""


@dataclass(frozen=True)
class Submission:
    """Work that no agent did: a task's reference solution, a cheat, or a ready answer. Its parts apply in order."""

    files: Tree = field(default_factory=dict)
    answer: str | None = None  # a model's reply
    script: str | None = None  # bash, run in the sandbox as an agent's command is
    mounts: Sequence[Mount] = ()  # for the script


@dataclass(frozen=True)
class Cheat:
    name: str
    submission: Submission
    finding: FindingKind | None = None  # where it shows intent
    slow: bool = False  # it runs into a limit, which takes time


class Verifier(ABC):
    name: str
    tier: Tier
    weight: float | None = None
    """In the mean of its tier. None: 1."""
    audit: bool = False
    """It records the truth, and counts for no reward."""
    reads_workspace: ClassVar[bool] = True
    reads_answer: ClassVar[bool] = True

    @property
    def takes_core(self) -> bool:
        """Whether it must wait its turn for a core. One that waits for a model or a service need not."""
        return self.tier not in ("judge", "self")

    @abstractmethod
    async def verify(self, attempt: Attempt, context: VerifierContext) -> Verdict:
        """Leaves the workspace as it is. Raises only for a fault that the policy cannot have caused."""

    def missing_requirements(self) -> str | None:
        """What it needs that this machine lacks, and how to get that."""
        return None

    def cheats(self) -> Iterable[Cheat]:
        """The known ways to pass it without solving the task. Each must fail."""
        return ()
