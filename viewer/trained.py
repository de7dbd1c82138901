"""What a run trained on, as its trained.jsonl records it."""

import json
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec import Struct

from rolltap.core.errors import RolltapError


class _Sample(Struct):
    episode: str
    length: int
    advantage: float
    drill: bool


class _Step(Struct):
    step: int
    episodes: tuple[str, ...]
    samples: tuple[_Sample, ...] | None = None  # an earlier release did not record them


class Use(Struct, frozen=True):
    """One time that one of an episode's chains was trained on."""

    step: int
    length: int  # in tokens, which tells the chain
    advantage: float
    drill: bool


class Training(Struct):
    """What the run did with one episode."""

    step: int | None = None  # the step that took it
    is_known: bool = True  # False if that step did not record what it trained on
    uses: list[Use] = []


class TrainedLog:
    def __init__(self, folder: Path) -> None:
        self._path = folder / "trained.jsonl"

    def episodes_of(self, step: int) -> tuple[str, ...]:
        rows = self._steps_with([f'"step": {step},'])
        return next((row.episodes for row in rows if row.step == step), ())

    def training_of(self, episode_ids: Collection[str]) -> dict[str, Training]:
        found = {episode_id: Training() for episode_id in episode_ids}
        for row in self._steps_with([json.dumps(episode_id) for episode_id in episode_ids]):
            for episode_id in found.keys() & row.episodes:
                found[episode_id].step = row.step
                found[episode_id].is_known = row.samples is not None
            for sample in row.samples or ():
                if sample.episode in found:
                    found[sample.episode].uses.append(Use(row.step, sample.length, sample.advantage, sample.drill))
        return found

    def _steps_with(self, texts: Collection[str]) -> Iterator[_Step]:
        """Parse only the lines that hold one of these texts, since the file is large."""
        with suppress(FileNotFoundError), self._path.open(encoding="utf-8", errors="replace") as lines:
            for line in lines:
                if not line.endswith("\n") or not any(text in line for text in texts):  # the last may be half written
                    continue
                try:
                    yield msgspec.json.decode(line, type=_Step)
                except msgspec.DecodeError as error:
                    raise RolltapError(f"{self._path} is damaged: {error}") from error
