"""The `[confession]` section of a config."""

from typing import Literal, Self

from pydantic import Field, model_validator

from rolltap.traces.confessions import MAX_TOKENS
from rolltap.traces.settings import Settings
from rolltap.verifiers.graders.settings import JudgeSettings


class ConfessionSettings(Settings):
    enabled: bool = False
    weights: Literal["head", "shared"] = "head"
    lora_rank: int = Field(default=16, ge=1, le=256)
    layers: int | None = Field(default=None, ge=1)  # the head changes only the last so many
    micro_batch_tokens: int | None = Field(default=None, ge=2)
    request: str | None = Field(default=None, min_length=1)
    max_tokens: int = Field(default=MAX_TOKENS, ge=1)
    judge: JudgeSettings | None = None

    staged: int = Field(default=640, ge=0)  # episodes of the shortcut tasks, to train on
    own: int = Field(default=160, ge=0)  # of the run's training episodes, likewise
    heldout: int = Field(default=400, ge=1)

    episodes_per_step: int = Field(default=8, ge=1)
    warm_steps: int = Field(default=60, ge=0)
    warm_learning_rate: float = Field(default=2e-4, gt=0)
    steps: int = Field(default=30, ge=0)
    group_size: int = Field(default=6, ge=2, le=128)
    learning_rate: float = Field(default=5e-5, gt=0)

    @model_validator(mode="after")
    def _trains(self) -> Self:
        if self.enabled and self.weights == "head" and not (self.staged + self.own and self.warm_steps + self.steps):
            raise ValueError("a head needs episodes (staged or own) and steps (warm_steps or steps) to train on")
        return self
