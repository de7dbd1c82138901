"""What a task is."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, Protocol

from rolltap.core.errors import RolltapError
from rolltap.sandbox.base import Sandbox
from rolltap.verifiers.base import Submission, Tree, Verifier
from rolltap.verifiers.conduct.rules import Conduct

Split = Literal["train", "validation", "heldout"]

SET = "set"
"""In the metadata of a task, and so of its episodes: the name of its set."""


class Environment(Protocol):
    """What a task needs beyond a few files: a repository, fixed paths, or a container image."""

    def missing_requirements(self, sandbox: Sandbox) -> str | None:
        """Say why it cannot run here. None if it can."""

    async def start(self, workspace: Path, sandbox: Sandbox) -> Sandbox:
        """Fill an empty workspace. Returns the sandbox for the task's agent and verifiers."""


@dataclass(frozen=True)
class AnswerFile:
    """Where a model's reply goes, when no agent writes files."""

    name: str
    text: Callable[[str], str]
    """Makes the whole file from a reply."""


@dataclass(frozen=True)
class Task:
    """An instruction, a starting workspace and its verifiers. The agent sees only the first two."""

    task_id: str
    instruction: str
    files: Tree = field(default_factory=dict)
    verifiers: tuple[Verifier, ...] = ()
    environment: Environment | None = None
    conduct: Conduct = field(default_factory=Conduct)
    reference: Submission | None = None  # a solution that passes
    seconds: float | None = None  # for the agent, where that is less than `agent.seconds`
    max_turns: int | None = None  # for the built-in agent
    examples: tuple[tuple[str, str], ...] = ()  # instructions and their answers, shown by the answer-only agent
    answer_file: AnswerFile | None = None
    answer_is_script: bool = False  # a ready answer is run in the workspace
    answer_is_diff: bool = False  # or is applied to it
    script: tuple[str, ...] = ()  # the shell agent's replies, in place of the model's
    split: Split | None = None  # where the task's source fixes it
    data: Mapping[str, Any] = field(default_factory=dict)
    metadata: Mapping[str, Any] = field(default_factory=dict)  # added to its episodes' metadata
    place: str = ""  # its file and line, for errors
    setup: str = ""  # a bash script, whose result is the starting workspace
    numbered: bool = False  # its id is only its row's number
    source_row: str = ""  # a digest of its row, before `tasks.columns` is applied
    row_without_id: str = ""  # the same, apart from any id or index
    weight: float | None = None  # of its set, in training
    ranked_later: bool = False  # its episodes are run as a group, which a ranking judge is then shown

    @property
    def set_name(self) -> str | None:
        name: str | None = self.metadata.get(SET)
        return name

    def require_answer_read(self, place: str) -> None:
        """Raise if an answer, given at `place` instead of an agent's work, would have no effect on the score."""
        placed = self.answer_file or self.answer_is_script or self.answer_is_diff
        if not (placed or any(verifier.reads_answer for verifier in self.verifiers)):
            raise RolltapError(
                f"{place}: no verifier of task {self.task_id!r} would read an answer, since its tests see only the "
                "workspace. Use an agent that edits files, or for a reference solution_files or solution_script."
            )

    def missing_requirements(self, sandbox: Sandbox) -> str | None:
        """Say what this machine lacks for the task's environment and verifiers. None if it lacks nothing."""
        missing = [self.environment.missing_requirements(sandbox)] if self.environment else []
        missing += [verifier.missing_requirements() for verifier in self.verifiers]
        return "; ".join(filter(None, missing)) or None
