"""The `[ablate]` and `[evolve]` sections of a config."""

from typing import Any, Literal

from pydantic import Field, field_validator

from rolltap.traces.settings import Settings
from rolltap.verifiers.graders.settings import JudgeSettings

BASE = "base"  # the config as it is

Editable = Literal[
    "prompts.examples",
    "prompts.system",
    "prompts.task",
    "prompts.stock_examples",
    "one_line",
    "max_turns",
    "plan",
    "state_files",
    "sub_agents",
]
"""All that a proposer can change. Each lies under `[agent]`."""

_LAYERS: dict[str, dict[str, Any]] = {
    "plan": {"agent": {"plan": True}},
    "state_files": {"agent": {"state_files": True}},
    "sub_agents": {"agent": {"sub_agents": 3}},
    "memory": {"memory": {}},
}
_VARIED = ("agent", "memory", "model", "engine", "rollout")


class AblateSettings(Settings):
    variants: dict[str, dict[str, Any]] = Field(default_factory=dict)  # what each changes in the config
    split: Literal["validation", "heldout"] = "validation"
    samples: int = Field(default=1, ge=1)
    by: str | None = None  # a field of the tasks, for a table by its values
    practice: int = Field(default=32, ge=0)  # training tasks that fill a new memory

    @field_validator("variants")
    @classmethod
    def _vary_only_the_agent(cls, variants: dict[str, dict[str, Any]]) -> dict[str, dict[str, Any]]:
        if BASE in variants:
            raise ValueError(f"{BASE} is the config as it is. Give the variant another name")
        for name, changes in variants.items():
            if fixed := next((section for section in changes if section not in _VARIED), None):
                raise ValueError(f"{name}.{fixed}: all meet the same tasks and seeds. Vary {', '.join(_VARIED)}")
        return variants

    @property
    def or_layers(self) -> dict[str, dict[str, Any]]:
        return self.variants or _LAYERS


class EvolveSettings(Settings):
    keys: tuple[Editable, ...] = Field(default=("prompts.system", "prompts.task", "prompts.examples"), min_length=1)
    search: int = Field(default=64, ge=1)  # training tasks that it searches on
    proposer: JudgeSettings | None = None  # None: the run's own model

    proposals: int = Field(default=12, ge=1)
    tokens: int | None = Field(default=None, ge=1)
    seconds: float | None = Field(default=None, gt=0)
