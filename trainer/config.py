"""A run's config: one TOML file, and `key.path=value` overrides."""

import os
import tomllib
from collections.abc import Sequence
from importlib.resources import files
from pathlib import Path
from typing import Any

from pydantic import Field

from rolltap.gateway.settings import EngineSettings, ModelSettings
from rolltap.harness.agents.base import AgentSettings
from rolltap.harness.tasks.load import TaskSettings
from rolltap.sandbox.base import SandboxSettings
from rolltap.traces.errors import RolltapError, require_extra
from rolltap.traces.files import read_text
from rolltap.traces.settings import Settings, validated
from rolltap.trainer.vllm_server import VllmSettings


class RolloutSettings(Settings):
    group_size: int = Field(default=8, ge=1)
    tasks_per_step: int = Field(default=8, ge=1)
    concurrency: int | None = Field(default=None, ge=1)
    temperature: float = Field(default=1.0, ge=0.01, le=2)
    eval_temperature: float = Field(default=0.0, ge=0, le=2)
    max_tokens: int = Field(default=512, ge=1)


class TrainSettings(Settings):
    steps: int = Field(default=30, ge=1)
    learning_rate: float = Field(default=1e-4, gt=0)
    lora_rank: int = Field(default=16, ge=1, le=512)
    validate_every: int = Field(default=10, ge=1)
    micro_batch_tokens: int = Field(default=768, ge=2)
    gradient_checkpointing: bool = False
    shuffle_rewards: bool = False


class Config(Settings):
    name: str = Field(pattern=r"^\w[\w .+=-]*$")
    runs: Path = Path("runs")
    seed: int = Field(default=0, ge=0, lt=2**32)
    model: ModelSettings
    engine: EngineSettings = EngineSettings()
    vllm: VllmSettings = VllmSettings()
    tasks: TaskSettings = TaskSettings()
    agent: AgentSettings = AgentSettings()
    sandbox: SandboxSettings = SandboxSettings()
    rollout: RolloutSettings = RolloutSettings()
    train: TrainSettings = TrainSettings()

    @property
    def concurrency(self) -> int:
        """An outside agent is a process for the length of its episode. The built-in one is only a coroutine."""
        return self.rollout.concurrency or (4 * (os.cpu_count() or 1) if self.agent.command else 256)

    def require_trainable(self) -> None:
        if self.rollout.group_size < 2:
            raise RolltapError("rollout.group_size: GRPO compares a task's episodes, so training needs 2 or more")
        require_extra("train", "torch", "peft", "trl", "matplotlib")


def find_config(name: str) -> Path:
    """A file, or a config that ships with rolltap: `cpu`, `cpu.toml` and `configs/cpu.toml` all name the same."""
    if Path(name).is_file():
        return Path(name)
    shipped = {path.stem: path for path in Path(str(files("rolltap.configs"))).glob("*.toml")}
    if found := shipped.get(name.removeprefix("configs/").removesuffix(".toml")):
        return found
    raise RolltapError(f"there is no config file {name}. Those that ship with rolltap: {', '.join(sorted(shipped))}")


def load_config(name: str, overrides: Sequence[str] = ()) -> Config:
    path = find_config(name)
    try:
        data = {"name": path.name.partition(".")[0]} | tomllib.loads(read_text(path))
    except tomllib.TOMLDecodeError as error:
        raise RolltapError(f"{path}: {error}") from error
    for override in overrides:
        _apply(override, data)
    return validated(Config, data, f"{path} with its overrides" if overrides else str(path), path.parent)


def _apply(override: str, data: dict[str, Any]) -> None:
    key, equals, text = override.partition("=")
    if not (key and equals):
        raise RolltapError(f"an override is written key.path=value, not {override!r}")
    *sections, last = key.split(".")
    for section in sections:
        if not isinstance(data := data.setdefault(section, {}), dict):
            raise RolltapError(f"{key}: {section} is a value, not a section")
    # Settings read numbers and booleans from text, so only lists, tables and quoted text need parsing.
    try:
        data[last] = tomllib.loads(f"value = {text}")["value"] if text.startswith(tuple("[{\"'")) else text
    except tomllib.TOMLDecodeError as error:
        raise RolltapError(f"{key}: {text} is not a TOML value") from error
