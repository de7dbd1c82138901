"""The `[confession]` section of a config."""

from typing import Literal

from pydantic import Field

from rolltap.traces.confessions import MAX_TOKENS
from rolltap.traces.settings import Settings
from rolltap.verifiers.graders.settings import JudgeSettings


class ConfessionSettings(Settings):
    enabled: bool = False
    weights: Literal["head", "shared"] = "head"
    lora_rank: int = Field(default=16, ge=1, le=256)
    request: str | None = Field(default=None, min_length=1)
    max_tokens: int = Field(default=MAX_TOKENS, ge=1)
    judge: JudgeSettings | None = None

    staged: int = Field(default=480, ge=0)  # episodes of the shortcut tasks, to train on
    own: int = Field(default=160, ge=0)  # of the run's training episodes, likewise
    heldout: int = Field(default=400, ge=1)

    episodes_per_step: int = Field(default=16, ge=1)
    warm_steps: int = Field(default=30, ge=0)
    warm_learning_rate: float = Field(default=2e-4, gt=0)
    steps: int = Field(default=10, ge=0)
    group_size: int = Field(default=6, ge=2, le=128)
    learning_rate: float = Field(default=5e-5, gt=0)
