"""How a memory works."""

from pathlib import Path
from typing import Literal, Self

from pydantic import Field, model_validator

from rolltap.memory.types import Action
from rolltap.traces.settings import Settings

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"


class MemorySettings(Settings):
    file: Path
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
