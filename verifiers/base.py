"""What a verifier is given, and what it gives back."""

import os
import stat
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from msgspec.structs import replace

from rolltap.sandbox.base import Sandbox
from rolltap.traces.errors import describe
from rolltap.traces.types import Score, Tier

MAX_FILE_BYTES = 16 << 20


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

    def read(self, name: str) -> str | None:
        """The text of a workspace file. None if it is missing, over 16 MiB, not a plain file, or leads outside."""
        try:
            path = Path(os.path.realpath(self.workspace / name))
            status = path.stat()
            inside = path.is_relative_to(self.workspace.resolve())
            if inside and stat.S_ISREG(status.st_mode) and status.st_size <= MAX_FILE_BYTES:
                return path.read_bytes().decode("utf-8-sig", errors="replace")
        except OSError:
            pass
        return None


class Verifier(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def tier(self) -> Tier: ...

    async def verify(self, attempt: Attempt, sandbox: Sandbox) -> Score:
        """Give a value and its evidence. Raise only for a fault that the policy cannot have caused."""


async def score_attempt(verifiers: Sequence[Verifier], attempt: Attempt, sandbox: Sandbox) -> list[Score]:
    """One score for each verifier. One that raises has no value: a broken verifier is not a zero."""
    scores = []
    for verifier in verifiers:
        try:
            score = await verifier.verify(attempt, sandbox)
        except Exception as error:
            score = Score(evidence=describe(error))
        scores.append(replace(score, name=verifier.name, tier=verifier.tier))
    return scores
