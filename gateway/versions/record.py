"""versions.json: each version that a learning run has made, what became of it, and why.

The gateway serves what this file says, and nothing else. The learner and `rolltap rollback` replace it whole, under a
lock, and a version's adapter is on disk before the file names it. So no crash leaves an unchecked version in service.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path
from typing import Literal

import msgspec
from msgspec import Struct

from rolltap.core.disk import atomic_write, open_locked
from rolltap.core.errors import RolltapError
from rolltap.core.versioned import read_versioned
from rolltap.traces.types import now

FORMAT = 1
VERSIONS = "versions.json"

Stage = Literal[
    "refused",  # by validation or the gate, so it was never served
    "canary",  # it gets a share of the new episodes
    "serving",  # it gets all the others
    "retired",  # a later version took its place
    "rolled_back",
]


class Decision(Struct, frozen=True):
    stage: Stage
    reason: str
    at: datetime


class Version(Struct):
    """The weights after one training step, whose number it has. Version 0 is the model that the run began with."""

    number: int
    lineage: list[int]  # the latest steps that made these weights, oldest first. It ends with its own
    validation: float | None = None
    live_reward: float | None = None  # a mean over tasks, of all the scored episodes that it served
    live_episodes: int = 0
    decisions: list[Decision] = []

    @property
    def stage(self) -> Stage:
        return self.decisions[-1].stage

    @property
    def was_promoted(self) -> bool:
        return any(decision.stage == "serving" for decision in self.decisions)

    def move_to(self, stage: Stage, reason: str) -> None:
        self.decisions.append(Decision(stage, reason, now()))


class Versions(Struct):
    format: int = FORMAT
    versions: list[Version] = []  # oldest first
    # After this step the trainer went back to that version's weights, and gave up its own.
    restart_step: int = 0
    restart_version: int = 0
    traffic: dict[str, int] = {}  # how many episodes there are, by what became of them
    stopped: str | None = None  # why training has stopped, while serving goes on

    @property
    def serving(self) -> Version:
        return next(version for version in self.versions if version.stage == "serving")

    @property
    def canary(self) -> Version | None:
        return next((version for version in self.versions if version.stage == "canary"), None)

    def numbered(self, number: int) -> Version | None:
        return next((version for version in self.versions if version.number == number), None)


def adapter_of(run: Path, number: int) -> Path:
    return run / "versions" / str(number)


def read_versions(run: Path) -> Versions:
    path = run / VERSIONS
    if not path.is_file():
        raise RolltapError(f"{run} is not the folder of a `rolltap learn`: it has no {VERSIONS}")
    versions = read_versioned(path, Versions, FORMAT)
    stages = [version.stage if version.decisions else None for version in versions.versions]
    if None in stages or stages.count("serving") != 1 or stages.count("canary") > 1:
        raise RolltapError(f"{path} is damaged: exactly one version must be serving, and at most one a canary")
    return versions


def write_versions(run: Path, versions: Versions) -> None:
    with atomic_write(run / VERSIONS) as partial:
        partial.write_bytes(msgspec.json.format(msgspec.json.encode(versions)))


@contextmanager
def changing_versions(run: Path) -> Iterator[Versions]:
    """Yield the versions, and store them if the block changes them. No other process changes them meanwhile."""
    lock = open_locked(run / ".versions.lock", os.O_WRONLY)
    try:
        versions = read_versions(run)
        before = msgspec.json.encode(versions)
        yield versions
        if msgspec.json.encode(versions) != before:
            write_versions(run, versions)
    finally:
        os.close(lock)


def roll_back(run: Path, to: int | None) -> Versions:
    """Give all new episodes to an earlier version.

    With none named, that takes back the newest change: the canary if there is one, and otherwise the last promotion.
    """
    read_versions(run)  # so that no lock is left in a folder of another kind
    with changing_versions(run) as versions:
        serving, canary = versions.serving, versions.canary
        earlier = [version for version in versions.versions if version.stage == "retired"]
        choices = {version.number: version for version in versions.versions if version.was_promoted}
        if to is None and not (canary or earlier):
            raise RolltapError(f"version {serving.number} is serving, and there is no earlier one to go back to")
        if to is None:
            to = serving.number if canary else earlier[-1].number
        if to not in choices:
            raise RolltapError(
                f"--to: version {to} is not one of those that were promoted: {', '.join(map(str, choices))}"
            )
        if not adapter_of(run, to).is_dir():
            raise RolltapError(f"{adapter_of(run, to)} has been deleted. Choose another version with --to.")

        for version in versions.versions:
            if version is canary or (version.number > to and version.stage in ("serving", "retired")):
                version.move_to("rolled_back", f"`rolltap rollback` went back to version {to}")
        if to > serving.number:  # an earlier rollback is undone
            serving.move_to("retired", f"`rolltap rollback` went back to version {to}")
        if to != serving.number:
            choices[to].move_to("serving", "`rolltap rollback` went back to it")
    return versions
