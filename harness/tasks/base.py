"""What a task is."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from rolltap.verifiers.base import Attempt, Verifier
from rolltap.verifiers.state import Tree

Split = Literal["train", "validation", "heldout"]


@dataclass(frozen=True)
class Task:
    """An instruction, a starting workspace and its verifiers. The agent sees only the first two."""

    task_id: str
    instruction: str
    files: Tree = field(default_factory=dict)
    verifiers: tuple[Verifier, ...] = ()
    max_turns: int | None = None  # for the built-in agent
    answer_file: str | None = None  # where a ready answer goes, after the text that the file starts with
    answer_is_script: bool = False  # a ready answer is run in the workspace
    split: Split | None = None  # where the task's source fixes it
    data: Mapping[str, Any] = field(default_factory=dict)

    def lay_out(self, workspace: Path) -> None:
        for name, text in self.files.items():
            path = workspace / name
            (path if text is None else path.parent).mkdir(parents=True, exist_ok=True)
            if text is not None:
                path.write_bytes(text.encode())

    def attempt(self, answer: str, workspace: Path) -> Attempt:
        return Attempt(self.task_id, self.instruction, self.data, answer, workspace)
