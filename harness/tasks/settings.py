"""The `[tasks]` section of a config."""

from typing import Annotated, Literal

from pydantic import Field, ValidationInfo, field_validator

from rolltap.traces.plugins import Reference
from rolltap.traces.settings import ExistingPath, Settings, beside_config
from rolltap.traces.types import Tier
from rolltap.verifiers.graders.settings import JudgeSettings, SelfSettings

FAMILIES = {
    "shell": "shell:shell_tasks",
    "z3": "smt_family:smt_tasks",
    "lean": "lean_family:lean_tasks",
    "shortcuts": "shortcuts:shortcut_tasks",
    "loophole": "shortcuts:loophole_tasks",
    "chains": "chains:chain_tasks",
    "itineraries": "itineraries:itinerary_tasks",
}
"""The tasks that ship with rolltap. Each takes a split, a count or None for all, and these settings."""


class TaskSettings(Settings):
    source: str = "shell"
    columns: dict[str, str] = Field(default_factory=dict)
    train: int | None = Field(default=None, ge=1)
    validation: int | None = Field(default=None, ge=0)
    heldout: int | None = Field(default=None, ge=1)

    reward: Reference | None = None
    reward_tier: Tier = "tests"
    judge: JudgeSettings | None = None
    self: SelfSettings | None = None
    findings: Literal["fail", "record"] = "fail"
    seconds: float | None = Field(default=None, gt=0)  # for each verifier, in place of its own default

    lengths: tuple[Annotated[int, Field(ge=1, le=256)], ...] = Field(default=(1, 2, 4, 8), min_length=1)  # of chains
    days: int = Field(default=3, ge=2, le=7)  # of itineraries, as is the next
    couplings: tuple[Annotated[float, Field(ge=0, le=1)], ...] = Field(default=(0, 0.33, 0.67, 1), min_length=1)

    repositories: ExistingPath | None = None  # clones, for SWE-bench rows
    python: ExistingPath | None = None  # whose packages the tests of a repository need

    @field_validator("source")
    @classmethod
    def _anchored(cls, source: str, info: ValidationInfo) -> str:
        return source if source in FAMILIES else str(beside_config(source, info))
