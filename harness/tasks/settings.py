"""The `[tasks]` section of a config."""

import importlib.util
from difflib import get_close_matches
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    Field,
    SerializerFunctionWrapHandler,
    ValidationInfo,
    field_validator,
    model_serializer,
    model_validator,
)

from rolltap.core.plugins import Reference
from rolltap.core.settings import ExistingPath, Settings, beside_config
from rolltap.harness.tasks.base import Split
from rolltap.harness.tasks.readers.names import FIELDS, field_named
from rolltap.traces.types import Tier
from rolltap.verifiers.graders.settings import SelfSettings, TaskJudgeSettings
from rolltap.verifiers.reward_function import RewardSettings

FAMILIES = ("shell", "rules", "shell_and_rules", "z3", "lean", "shortcuts", "loophole", "chains", "itineraries")
"""The tasks that ship with rolltap. `load.GENERATORS` has their functions, which import this module."""

DEFAULT_SOURCE = "shell"
HUB = "hf:"  # begins a source that `datasets.load_dataset` reads

PUBLIC_SETS: dict[str, dict[str, Any]] = {
    "dapo-math": {
        "source": f"{HUB}open-r1/DAPO-Math-17k-Processed",
        "subset": "en",
        "columns": {"instruction": "prompt", "expected_answer": "solution"},
    },
}
"""Data sets that a source can name in one word, with the settings that read each."""


class SourceSettings(Settings):
    """Where tasks come from, how many are used, and what scores them."""

    source: str = DEFAULT_SOURCE
    subset: str | None = None  # of a Hugging Face data set, as is the next
    splits: dict[str, Split] = Field(default_factory=dict)  # its names for splits, and ours
    columns: dict[str, str] = Field(default_factory=dict)  # for a field, the column that holds it
    own_columns: tuple[str, ...] = ()  # never read as fields, whatever their names
    train: int | None = Field(default=None, ge=1)
    validation: int | None = Field(default=None, ge=0)
    heldout: int | None = Field(default=None, ge=1)

    reward: Reference | None = None
    reward_tier: Tier = "tests"
    rewards: tuple[RewardSettings, ...] = ()
    judge: TaskJudgeSettings | None = None
    self: SelfSettings | None = None
    findings: Literal["fail", "record"] = "fail"
    seconds: float | None = Field(default=None, gt=0)  # for each verifier, in place of its own default

    lengths: tuple[Annotated[int, Field(ge=1, le=256)], ...] = Field(default=(1, 2, 4, 8), min_length=1)  # of chains
    days: int = Field(default=3, ge=2, le=7)  # of itineraries, as is the next
    couplings: tuple[Annotated[float, Field(ge=0, le=1)], ...] = Field(default=(0, 0.33, 0.67, 1), min_length=1)

    repositories: ExistingPath | None = None  # clones, for SWE-bench rows
    python: ExistingPath | None = None  # whose packages the tests of a repository need

    @property
    def has_reward_function(self) -> bool:
        return bool(self.reward or self.rewards)

    @field_validator("columns")
    @classmethod
    def _by_field(cls, columns: dict[str, str]) -> dict[str, str]:
        by_field = {}
        for key, column in columns.items():
            field = field_named(key)
            if field is None:
                longer = [field for field in FIELDS if key.lower() in field.split("_")]  # "answer", of expected_answer
                close = longer or get_close_matches(key.lower(), FIELDS, n=1)
                advice = f"Did you mean {close[0]}?" if close else 'Write FIELD = "your column".'
                raise ValueError(f"{key!r} is not a field of a task. {advice}")
            by_field[field] = column
        return by_field

    @field_validator("source")
    @classmethod
    def _anchored(cls, source: str, info: ValidationInfo) -> str:
        if source in FAMILIES or source in PUBLIC_SETS:
            return source
        if not source.startswith(HUB):
            path = beside_config(source, info)
            has_backslash = "\\" in source or any(escaped in source for escaped in "\t\n\r")  # as in "data\tasks.csv"
            if has_backslash and not path.exists():
                raise ValueError(f"there is no {source!r}. Write a path with / between its folders")
            return str(path)
        name = source.removeprefix(HUB)
        if not name:
            raise ValueError(f"expected {HUB}owner/name")
        folder = beside_config(name, info)
        return f"{HUB}{folder}" if folder.is_dir() else source


class TaskSet(SourceSettings):
    """One of `[[tasks.sets]]`. What it does not set, it takes from `[tasks]`."""

    name: str = Field(pattern=r"^\w[\w.-]*$")
    source: str
    weight: float = Field(default=1.0, gt=0, le=1e9)

    @model_serializer(mode="wrap")
    def _only_its_own(self, serialize: SerializerFunctionWrapHandler) -> dict[str, Any]:
        """Leave out the defaults, which in a saved config would hide the values of `[tasks]`."""
        return {key: value for key, value in serialize(self).items() if key in self.model_fields_set}


class TaskSettings(SourceSettings):
    sets: tuple[TaskSet, ...] = ()

    @model_validator(mode="after")
    def _sets_agree(self) -> Self:
        if self.sets and self.source != DEFAULT_SOURCE:
            raise ValueError("give a source or sets, not both. To use this source too, make it one of the sets")
        names = [task_set.name for task_set in self.sets]
        for name in names:
            if names.count(name) > 1:
                raise ValueError(f"two sets are named {name!r}")
        return self

    def of_set(self, task_set: TaskSet) -> "TaskSettings":
        """Give the settings of one set as if it were the only source."""
        own = task_set.model_fields_set & SourceSettings.model_fields.keys()
        return self.model_copy(update={"sets": (), **{key: getattr(task_set, key) for key in own}})

    @property
    def origin(self) -> str:
        """Name where the tasks come from, for a message."""
        return "tasks.sets" if self.sets else self.source

    @property
    def private_paths(self) -> list[Path]:
        """List what a sandboxed agent must not read: task files, rewards' sources and repositories, of every set."""
        paths: list[Path | None] = []
        for settings in [self.of_set(task_set) for task_set in self.sets] or [self]:
            paths.append(_source_path(settings.source))
            paths.append(settings.repositories)  # their later commits hold the solutions
            paths.append(_function_path(settings.reward) if settings.reward else None)
            paths += [_function_path(reward.function) for reward in settings.rewards]
        return list(dict.fromkeys(path.absolute() for path in paths if path))


def _source_path(source: str) -> Path | None:
    if source in FAMILIES or source in PUBLIC_SETS:
        return None
    path = Path(source.removeprefix(HUB))
    is_on_hub = source.startswith(HUB) and not path.is_dir()
    return None if is_on_hub else path


def _function_path(reference: str) -> Path | None:
    source = reference.rpartition(":")[0]
    if source.endswith(".py"):
        return Path(source)
    try:
        spec = importlib.util.find_spec(source)
    except (ImportError, ValueError):  # loading the function says what is wrong
        return None
    return Path(spec.origin) if spec and spec.origin and spec.has_location else None
