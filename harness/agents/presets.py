"""The agents that rolltap knows by name. Each is a table in presets.toml."""

import tomllib
from functools import cache
from importlib.resources import files
from pathlib import PurePosixPath
from typing import Annotated, Self

from pydantic import AfterValidator, Field, StringConstraints, model_validator

from rolltap.core.settings import Settings
from rolltap.traces.types import SideRule


def _inside_home(name: str) -> str:
    path = PurePosixPath(name)
    if path.is_absolute() or not path.parts or {"..", "~"} & set(path.parts):
        raise ValueError("a file's name counts from the agent's home folder, as in .config/agent.json")
    return name


HomeFiles = dict[Annotated[str, AfterValidator(_inside_home)], str]
VariableName = Annotated[str, StringConstraints(pattern=r"^[A-Za-z_][A-Za-z0-9_]*$")]
Variables = dict[VariableName, str]


class SideCall(Settings):
    """A `SideRule`, as a config writes it."""

    model: str | None = Field(default=None, min_length=1)
    phrase: str | None = Field(default=None, min_length=1)

    @model_validator(mode="after")
    def _has_condition(self) -> Self:
        if not (self.model or self.phrase):
            raise ValueError("give a model or a phrase, or the rule would keep every call out of training")
        return self

    @property
    def rule(self) -> SideRule:
        return SideRule(self.model, self.phrase)


class Preset(Settings):
    install: str
    command: tuple[str, ...]
    env: Variables = Field(default_factory=dict)
    files: HomeFiles = Field(default_factory=dict)
    side_calls: tuple[SideCall, ...] = ()


@cache
def presets() -> dict[str, Preset]:
    tables = tomllib.loads(files("rolltap.harness.agents").joinpath("presets.toml").read_text(encoding="utf-8"))
    return {name: Preset(**table) for name, table in tables.items()}


def unknown_preset(name: str) -> str:
    return f"there is no preset {name!r}. There are: {', '.join(presets())}"


def _known(name: str) -> str:
    if name not in presets():
        raise ValueError(unknown_preset(name))
    return name


PresetName = Annotated[str, AfterValidator(_known)]
