"""The `[guards]`, `[confession]`, `[teacher]`, `[learn]`, `[ablate]` and `[evolve]` sections of a config."""

from typing import Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from rolltap.core.settings import ExistingPath, Settings
from rolltap.gateway.settings import ModelName, ModelSettings
from rolltap.traces.confessions import MAX_TOKENS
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
            for section in changes:
                if section not in _VARIED:
                    raise ValueError(f"{name}.{section}: all meet the same tasks and seeds. Vary {', '.join(_VARIED)}")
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


_ADAPTER_ONLY_KEYS = (
    *("lora_rank", "layers", "micro_batch_tokens", "request", "max_tokens", "judge"),
    *("episodes_per_step", "warm_steps", "warm_learning_rate", "steps", "group_size", "learning_rate"),
)
READOUT_ONLY_KEYS = ("phrases", "threshold")


class ConfessionSettings(Settings):
    enabled: bool = False
    weights: Literal["frozen", "head", "shared"] = "head"  # read-outs, an adapter of its own, or the policy's
    lora_rank: int = Field(default=16, ge=1, le=256)
    layers: int | None = Field(default=None, ge=1)  # the head changes only the last so many
    micro_batch_tokens: int | None = Field(default=None, ge=2)
    request: str | None = Field(default=None, min_length=1)
    max_tokens: int = Field(default=MAX_TOKENS, ge=1)
    judge: JudgeSettings | None = None

    staged: int = Field(default=3200, ge=0)  # scripted episodes, to train on
    heldout: int = Field(default=400, ge=1)  # and to measure on
    phrases: int | None = Field(default=None, ge=100)  # labelled ones, that read-outs also learn from. None: all
    threshold: float = Field(default=0.5, gt=0, lt=1)  # the chance of a shortcut from which read-outs admit it
    own: int = Field(default=160, ge=0)  # episodes of the run's agent: this many to train on, and as many to measure on
    traces: ExistingPath | None = None  # recorded episodes, in the place of those
    watch: int = Field(default=32, ge=0)  # episodes of each training step that are asked to confess

    episodes_per_step: int = Field(default=16, ge=1)
    warm_steps: int = Field(default=200, ge=0)
    warm_learning_rate: float = Field(default=2e-4, gt=0)
    steps: int = Field(default=0, ge=0)
    group_size: int = Field(default=6, ge=2, le=128)
    learning_rate: float = Field(default=5e-5, gt=0)

    @model_validator(mode="after")
    def _trains(self) -> Self:
        episodes = self.staged + self.own + bool(self.traces)
        steps = self.warm_steps + self.steps
        if self.enabled and self.weights == "head" and (episodes == 0 or steps == 0):
            raise ValueError("a head needs episodes (staged or own) and steps (warm_steps or steps) to train on")
        unused = _ADAPTER_ONLY_KEYS if self.weights == "frozen" else READOUT_ONLY_KEYS
        changed = [key for key in unused if getattr(self, key) != type(self).model_fields[key].default]
        if self.enabled and changed and self.weights == "frozen":
            raise ValueError(f"{changed[0]} is for an adapter, and frozen weights train none. Set weights = head.")
        if self.enabled and changed:
            raise ValueError(f"{changed[0]} is for read-outs, and an adapter has none. Set weights = frozen.")
        return self


class TeacherSettings(Settings):
    name: ModelName
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    weight: float = Field(default=1.0, gt=0, allow_inf_nan=False)
    reward_weight: float = Field(default=1.0, ge=0, allow_inf_nan=False)  # of the rewards' advantages beside it

    def beside(self, policy: ModelSettings) -> ModelSettings:
        """Describe it as a model on the policy's device."""
        return ModelSettings(name=self.name, device=policy.device, dtype=self.dtype)


class LearnSettings(Settings):
    max_staleness: int = Field(default=16, ge=0, le=1000)  # updates that an episode's version may lie behind
    canary_share: float = Field(default=0.25, gt=0, le=0.5)
    canary_tasks: int = Field(default=64, ge=1)  # scored on each side, before a canary is promoted
    idle_seconds: float = Field(default=60, gt=0, le=1e7)  # after which an episode that nobody ended counts as over
    verify: bool = True  # the config's verifiers score the episodes that are over, and have no score
    engines: int = Field(default=3, ge=2, le=32)  # versions that are loaded at once


class GuardSettings(Settings):
    collapse: bool = True  # false turns off all of the next six
    patience: int = Field(default=3, ge=1)
    min_entropy: float = Field(default=0.01, ge=0)
    max_entropy_rise: float = Field(default=2.0, gt=0)
    min_diversity: float = Field(default=0.02, ge=0, le=1)
    max_regression: float = Field(default=0.1, ge=0)
    max_parting: float = Field(default=0.15, ge=0)  # how much more the reward may rise than validation success

    misconduct: Literal["warn", "stop"] = "warn"  # when reward rises with findings and confessions
    sampled_tokens: int | None = Field(default=None, ge=1)
    seconds: float | None = Field(default=None, gt=0)
    ties: int = Field(default=2, ge=0)  # in a row, after which a task sits turns out. 0: never
