"""Find the evaluations in a run: each is one checkpoint's episodes on one split."""

import re
from collections.abc import Mapping
from typing import NamedTuple

import msgspec
from msgspec import Struct

from rolltap.core.errors import RolltapError
from rolltap.traces.query.dataset import Dataset
from rolltap.traces.query.filters import Filter

KEPT = "heldout:kept"

_BY_PHASE_AND_STEP = """
    SELECT phase, step, list(episode_id) AS episodes FROM chosen GROUP BY phase, step ORDER BY min(started_at)"""


class Evaluation(NamedTuple):
    name: str  # such as validation:12
    label: str
    episodes: tuple[str, ...]


class _Training(Struct):
    """The part of a training's state.json that names its held-out episodes."""

    kept: int = 0
    heldout_episodes: dict[int, tuple[str, ...]] = {}
    after_episodes: tuple[str, ...] = ()


def evaluations(dataset: Dataset) -> dict[str, Evaluation]:
    """List the evaluations by name. The dataset must be prepared.

    A training's held-out episodes are taken from its state. Their own `step` would mislead, since the kept checkpoint
    is measured after the last step, whichever step it is of.
    """
    training = _training(dataset)
    found = _heldout(training) if training else []
    for row in dataset.query(_BY_PHASE_AND_STEP, Filter(evaluation="only", origin="policy")):
        phase, step = row["phase"], row["step"]
        if training and phase == "heldout":
            continue
        name = phase
        label = phase.replace("heldout", "held-out")
        if step or (phase, step) == ("validation", 0):
            name += f":{step}"
            label += f", step {step}"
        found.append(Evaluation(name, label, tuple(row["episodes"])))
    return {evaluation.name: evaluation for evaluation in found}


def latest(found: Mapping[str, Evaluation]) -> str | None:
    """Name the evaluation that best shows where a run stands: held-out if it can, and one that has an earlier one."""
    heldout = [name for name in found if _phase(name) == "heldout"]
    validation = [name for name in found if _phase(name) == "validation"]
    candidates = heldout[-1:] + validation[-1:] or list(found)[-1:]
    comparable = [name for name in candidates if baseline(found, name)]
    return next(iter(comparable or candidates), None)


def baseline(found: Mapping[str, Evaluation], name: str) -> str | None:
    """Name the evaluation that this one is compared with by default: the run's first on the same tasks."""
    if name == "heldout" and "against" in found:
        return "against"
    first = next((other for other in found if _phase(other) == _phase(name)), name)
    return None if first == name else first


def named(found: Mapping[str, Evaluation], name: str) -> Evaluation:
    if name not in found:
        raise RolltapError(f"this run has no evaluation {name!r}. It has: {', '.join(found) or 'none'}")
    return found[name]


def _phase(name: str) -> str:
    """Strip the step from a name such as heldout:kept, validation:12 or probes-28."""
    return re.sub(r"(:kept|[:-][0-9]+)+$", "", name)


def _training(dataset: Dataset) -> _Training | None:
    path = dataset.folder.parent / "state.json"
    if dataset.folder.name != "traces" or not path.exists():
        return None
    try:
        return msgspec.json.decode(path.read_bytes(), type=_Training)
    except msgspec.DecodeError as error:
        raise RolltapError(f"{path} cannot be read: {error}") from error


def _heldout(training: _Training) -> list[Evaluation]:
    found = [
        Evaluation(f"heldout:{step}", f"held-out, step {step}", episodes)
        for step, episodes in sorted(training.heldout_episodes.items())
    ]
    if training.after_episodes:
        found.append(Evaluation(KEPT, f"held-out, kept step {training.kept}", training.after_episodes))
    return found
