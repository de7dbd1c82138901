"""A run's config: one TOML file, and `key.path=value` overrides."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal, get_args

from pydantic import Field, model_validator

from rolltap.core.config_files import apply_override, find_config, read_config
from rolltap.core.errors import RolltapError, require_extra
from rolltap.core.plugins import Reference
from rolltap.core.settings import ExistingPath, Settings, validated
from rolltap.gateway.settings import EngineSettings, ModelSettings, RouteName, RouteSettings, UpstreamSettings
from rolltap.harness.agents.base import AgentSettings
from rolltap.harness.agents.choose import usual_concurrency
from rolltap.harness.cluster.settings import ClusterSettings
from rolltap.harness.probes.settings import ProbeSettings
from rolltap.harness.rollout import KEEP_KB
from rolltap.harness.tasks.base import Split
from rolltap.harness.tasks.settings import TaskSettings
from rolltap.memory.settings import RunMemorySettings
from rolltap.orchestrator.sections import (
    READOUT_ONLY_KEYS,
    AblateSettings,
    ConfessionSettings,
    EvolveSettings,
    GuardSettings,
    LearnSettings,
    TeacherSettings,
)
from rolltap.orchestrator.vllm_server import LORA_RANKS, VllmSettings
from rolltap.sandbox.base import SandboxSettings
from rolltap.traces.types import Tier
from rolltap.verifiers.graders.endpoints import JudgeModel


class RolloutSettings(Settings):
    group_size: int = Field(default=8, ge=1)
    tasks_per_step: int = Field(default=8, ge=1)
    concurrency: int | None = Field(default=None, ge=1)
    temperature: float = Field(default=1.0, ge=0.01, le=2)
    eval_temperature: float = Field(default=0.0, ge=0, le=2)
    max_tokens: int = Field(default=512, ge=1)
    keep_kb: int = Field(default=KEEP_KB, ge=0, le=2048)


class TrainSettings(Settings):
    algorithm: Reference = "grpo"
    backend: Reference = "trl"
    kl: float = Field(default=0, ge=0, allow_inf_nan=False)  # the coefficient of KL to the untrained model
    tis_cap: float | None = Field(default=None, ge=1, allow_inf_nan=False)  # turns on truncated importance sampling
    steps: int = Field(default=30, ge=0)  # 0 trains only a confession head
    learning_rate: float = Field(default=1e-4, gt=0)
    weights: Literal["adapter", "full"] = "adapter"  # what is trained: a LoRA adapter, or all of the model
    lora_rank: int = Field(default=16, ge=1, le=512)
    validate_every: int = Field(default=10, ge=1)
    micro_batch_tokens: int = Field(default=768, ge=2)
    gradient_checkpointing: bool = False
    tiers: tuple[Tier, ...] = Field(default=get_args(Tier), min_length=1)
    heldout_every: int | None = Field(default=None, ge=1)
    shuffle_rewards: bool = False
    staleness: int = Field(default=0, ge=0, le=16)
    report_to: tuple[Literal["tensorboard", "wandb"], ...] = ()


class StoredSettings(Settings):
    traces: ExistingPath
    method: Literal["grpo", "finetune"] = "grpo"
    min_reward: float | None = None
    measure: bool = True  # on the validation and held-out tasks


class SftSettings(Settings):
    traces: ExistingPath
    steps: int = Field(default=20, ge=1)
    learning_rate: float = Field(default=2e-4, gt=0)
    min_reward: float | None = None


class Config(Settings):
    name: str = Field(pattern=r"^\w[\w .+=-]*$")
    runs: Path = Path("runs")
    seed: int = Field(default=0, ge=0, lt=2**32)
    model: ModelSettings
    engine: EngineSettings = EngineSettings()
    vllm: VllmSettings = VllmSettings()
    routes: dict[RouteName, RouteSettings] = Field(default_factory=dict)
    upstream: UpstreamSettings | None = None
    tasks: TaskSettings = TaskSettings()
    agent: AgentSettings = AgentSettings()
    sandbox: SandboxSettings = SandboxSettings()
    cluster: ClusterSettings = ClusterSettings()
    rollout: RolloutSettings = RolloutSettings()
    train: TrainSettings = TrainSettings()
    confession: ConfessionSettings = ConfessionSettings()
    guards: GuardSettings = GuardSettings()
    stored: StoredSettings | None = None
    sft: SftSettings | None = None
    teacher: TeacherSettings | None = None
    learn: LearnSettings | None = None  # always set under `rolltap learn`, and in no other run
    memory: RunMemorySettings | None = None
    probes: ProbeSettings = ProbeSettings()
    ablate: AblateSettings = AblateSettings()
    evolve: EvolveSettings = EvolveSettings()

    @model_validator(mode="before")
    @classmethod
    def _measures_only_named_tasks(cls, data: Any) -> Any:
        """The default tasks have nothing to do with a user's traces."""
        if isinstance(data, dict) and isinstance(stored := data.get("stored"), dict) and "tasks" not in data:
            return data | {"stored": {"measure": False} | stored}
        return data

    @property
    def trained_splits(self) -> list[Split]:
        """Those that a training cannot do without."""
        gated: list[Split] = ["validation"] if self.probes.gate else []  # only a validated step is probed
        if self.stored:
            return ["heldout", *gated] if self.stored.measure else gated
        return ["train", "heldout", *gated]

    @property
    def shares_weights(self) -> bool:
        return self.confession.enabled and self.confession.weights == "shared"

    @property
    def has_own_head(self) -> bool:
        return self.confession.enabled and not self.shares_weights

    @property
    def concurrency(self) -> int:
        return self.rollout.concurrency or usual_concurrency(self.agent)

    @property
    def head_rank(self) -> int:
        """What a head adds to the rank of the adapter that an engine is given."""
        return self.confession.lora_rank if self.confession.enabled and self.confession.weights == "head" else 0

    def require_trainable(self, ranks: int = 1) -> None:
        """Raise unless this can be trained, by as many processes as a launcher has started."""
        if ranks > 1:
            self._require_shardable("a launch of several ranks")
        if self.train.weights == "full":
            self._require_shardable("train.weights = full")
            self._require_fit_for_checkpoints()
        if self.rollout.group_size < 2 and not (self.stored or self.learn or self.teacher):
            raise RolltapError("rollout.group_size: GRPO compares a task's episodes, so training needs 2 or more")
        if self.model.head:
            raise RolltapError(
                "model.head: a training has only the head that `confession.enabled` trains. Leave it out."
            )
        if not self.train.steps and not self.has_own_head:
            raise RolltapError("train.steps: 0 trains nothing, unless confession.enabled asks for a head")
        if self.confession.enabled and self.confession.judge:
            judge = JudgeModel.from_section(self.confession.judge, "confession.judge")
            if missing := judge.missing_requirements():
                raise RolltapError(missing)
        if self.stored and self.shares_weights:
            raise RolltapError("confession.weights: shared needs live episodes, so it cannot go with [stored]")
        if self.stored and self.confession.enabled and not self.confession.staged:
            raise RolltapError("confession.staged: with [stored], a head has no other episodes to train on")
        if self.stored and self.stored.method == "finetune" and self.train.shuffle_rewards:
            raise RolltapError("train.shuffle_rewards: fine-tuning has no groups to shuffle")
        if self.stored and self.stored.method == "finetune" and self.train.algorithm != "grpo":
            raise RolltapError("train.algorithm: stored.method = finetune imitates, and uses no other algorithm")
        if self.stored and self.stored.method == "finetune" and self.teacher:
            raise RolltapError("teacher: it scores the policy's own samples, and stored.method = finetune has none")
        if self.engine.kind == "vllm" and self.train.lora_rank + self.head_rank > LORA_RANKS[-1]:
            raise RolltapError(
                f"train.lora_rank and confession.lora_rank add up to over vLLM's limit, {LORA_RANKS[-1]}"
            )
        require_extra("train", "torch", "peft", "trl", "matplotlib", "llguidance")
        for service in self.train.report_to:
            require_extra(service, service)

    def _require_shardable(self, cause: str) -> None:
        if self.train.backend != "trl":
            raise RolltapError(f"train.backend: {cause} needs trl, and cannot go with {self.train.backend}")
        if self.shares_weights:
            raise RolltapError(f"confession.weights: shared cannot go with {cause}. Use frozen.")

    def _require_fit_for_checkpoints(self) -> None:
        if self.model.adapter:
            raise RolltapError(
                "model.adapter: train.weights = full starts from a whole model. "
                "Make one with `rolltap merge`, and name it in model.name."
            )
        if self.head_rank:
            raise RolltapError(
                "confession.weights: a head is an adapter of the untrained model, so it could not be served with the "
                "result of train.weights = full. Use frozen."
            )
        if self.cluster.gateway_workers > 1:
            raise RolltapError("cluster.gateway_workers: train.weights = full needs 1. Several share only adapters.")
        kind = self.engine.kind
        if kind not in ("embedded", "vllm") and ":" not in kind:
            raise RolltapError(f"engine.kind: train.weights = full needs embedded or vllm. {kind} takes no checkpoint.")
        needing_base = [f"routes.{name}" for name, route in self.routes.items() if route.is_frozen]
        if self.confession.enabled:
            needing_base.append("confession.enabled")
        if kind == "vllm" and needing_base:
            raise RolltapError(
                f"{needing_base[0]}: it needs the untrained weights, which train.weights = full replaces in vLLM. "
                "Leave it out, or set engine.kind=embedded."
            )


def load_config(name: str, overrides: Sequence[str] = ()) -> Config:
    path = find_config(name)
    data: dict[str, Any] = {"name": path.name.partition(".")[0]} | read_config(path)
    if {"confession.weights=head", "confession.weights=shared"} & {text.replace('"', "") for text in overrides}:
        for key in READOUT_ONLY_KEYS:  # no override can take them out of the file
            data.get("confession", {}).pop(key, None)
    for override in overrides:
        apply_override(override, data)
    return validated(Config, data, f"{path} with its overrides" if overrides else str(path), path.parent)
