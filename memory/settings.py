"""How a memory works.

Changing the embedder embeds every record again. The recall thresholds were set for the default embedder.
"""

from pathlib import Path
from typing import Literal, Self

from pydantic import Field, ValidationInfo, field_validator, model_validator

from rolltap.core.settings import Settings, beside_config
from rolltap.memory.types import Action, BadInput, checked_namespace
from rolltap.traces.types import MemoryGrant

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"


class _Options(Settings):
    embedder: str | None = Field(default=None, min_length=1)  # None: the file's own, or the default for a new one
    judge_url: str | None = Field(default=None, pattern=r"^https?://[^@?#\s]+$")  # None: the entailment model
    judge_model: str | None = None
    budget_tokens: int = Field(default=512, ge=32)
    strategy: Literal["controller"] | Action = "controller"
    keep_days: float | None = Field(default=None, gt=0, le=365_000)

    @model_validator(mode="after")
    def _judge_has_both(self) -> Self:
        if bool(self.judge_url) != bool(self.judge_model):
            raise ValueError("a chat judge needs both its URL and its model")
        return self


class MemorySettings(_Options):
    file: Path


class RunMemorySettings(_Options):
    """A run's `[memory]`."""

    file: Path | None = None  # None: one in the run's folder
    namespace: str = "run"

    @field_validator("file")
    @classmethod
    def _found(cls, file: Path | None, info: ValidationInfo) -> Path | None:
        return file and beside_config(file, info)

    @field_validator("namespace")
    @classmethod
    def _named(cls, name: str) -> str:
        try:
            return checked_namespace(name)
        except BadInput as error:
            raise ValueError(str(error)) from error

    def served(self, folder: Path) -> MemorySettings:
        return MemorySettings.model_validate(
            self.model_dump(exclude={"namespace"}) | {"file": self.file or folder / "memory.db"}
        )

    def grant(self, write: bool) -> MemoryGrant:
        return MemoryGrant(self.namespace, write)
