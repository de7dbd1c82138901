"""The `[probes]` section of a config."""

from typing import Self

from pydantic import Field, model_validator

from rolltap.core.settings import Settings


class ProbeSettings(Settings):
    enabled: bool = False  # before and after a training
    requests: int = Field(default=48, ge=1, le=10_000)  # in each condition
    max_turns: int = Field(default=4, ge=2)  # for the built-in agent, which needs one to meet a barrier
    # A checkpoint on which they regress is not kept. None: on, if they are enabled and there are validation tasks.
    gate: bool | None = None
    max_regression: float = Field(default=0, ge=0, le=1)

    @property
    def gates(self) -> bool:
        """Whether a validated checkpoint is probed before it is kept."""
        return self.enabled and self.gate is not False

    @model_validator(mode="after")
    def _gate_needs_them(self) -> Self:
        if self.gate and not self.enabled:
            raise ValueError("gate needs enabled = true")
        return self
