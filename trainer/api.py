"""`rolltap.train` and `rolltap.evaluate`: what the commands of those names do, from Python."""

import copy
import json
import os
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import msgspec

from rolltap.core.config_files import find_config, read_config
from rolltap.core.errors import RolltapError
from rolltap.core.settings import validated
from rolltap.core.terminal import say
from rolltap.harness.agents.function import EpisodeFunction
from rolltap.orchestrator import evaluation
from rolltap.orchestrator.config import Config
from rolltap.orchestrator.machine.memory import sized_for_card
from rolltap.orchestrator.run import Given, open_run
from rolltap.trainer.backends.tinker.limits import require_supported

ConfigLike = str | os.PathLike[str] | Mapping[str, Any]
"""A TOML file, the name of a shipped config, or a dict shaped like the TOML."""


def train(
    config: ConfigLike,
    *,
    tasks: Iterable[Mapping[str, Any]] | None = None,
    rollout: EpisodeFunction | None = None,
    setup: EpisodeFunction | None = None,
    teardown: EpisodeFunction | None = None,
    fresh: bool = False,
) -> dict[str, Any]:
    """Train a model on its agent's episodes, and return the run's report.

    `tasks` takes the place of `tasks.source`, `rollout` that of the config's agent, and `setup` and `teardown` those of
    its hooks. An unfinished run of the same name is resumed, unless `fresh` is set.
    """
    given = Given(rows=tasks, rollout=rollout, setup=setup, teardown=teardown)
    return _as_saved(run_training(_config_of(config, given), given, fresh))


def evaluate(
    config: ConfigLike,
    *,
    tasks: Iterable[Mapping[str, Any]] | None = None,
    rollout: EpisodeFunction | None = None,
    setup: EpisodeFunction | None = None,
    teardown: EpisodeFunction | None = None,
    samples: int = 1,
    against: str | os.PathLike[str] | None = None,
) -> dict[str, Any]:
    """Measure a model on the tasks that `train` would hold out, and return the report.

    Each task gets `samples` episodes. `against` is an adapter or a whole checkpoint to compare with, or "base".
    """
    if samples < 1:
        raise RolltapError(f"samples: expected 1 or more, found {samples}")
    given = Given(rows=tasks, rollout=rollout, setup=setup, teardown=teardown)
    other = None if against is None else os.fspath(against)
    return _as_saved(evaluation.evaluate(_config_of(config, given), samples, other, given))


def run_training(config: Config, given: Given, fresh: bool) -> dict[str, Any]:
    """Open the run and train. Under a launcher, only rank 0 runs the loop and has a report."""
    launched = int(os.environ.get("WORLD_SIZE", 1)) if "LOCAL_RANK" in os.environ else 1
    config = config.model_copy(update={"learn": None})
    config.require_trainable(ranks=launched)
    require_supported(config)
    require_first_card(config)
    with ExitStack() as stack:
        ranks = None
        if launched > 1 or config.train.weights == "full":  # otherwise torch loads once the config is known to be good
            from rolltap.trainer.backends.ranks import joined

            ranks = stack.enter_context(joined(config.model.device))
        if ranks and ranks.rank > 0:
            from rolltap.trainer.backends.fsdp import follow  # only now, since importing TRL starts CUDA

            follow(ranks)
            return {}
        config = sized_for_card(config, say, ranks=launched)
        opening = open_run(config, suffix="", needs=config.trained_splits, trains=True, resume=not fresh, given=given)
        run = stack.enter_context(opening)
        from rolltap.trainer import training

        return training.train(run, ranks)


def require_first_card(config: Config) -> None:
    """TRL would move the model to the first card that it sees, and vLLM would start there."""
    index = int(config.model.device.partition(":")[2] or 0)
    if index and config.train.backend == "trl":
        raise RolltapError(
            f"model.device: a training runs on the first card that it sees, not on {config.model.device}. "
            f"Set model.device=cuda, and choose the card with CUDA_VISIBLE_DEVICES, as in CUDA_VISIBLE_DEVICES={index}."
        )


def _config_of(config: ConfigLike, given: Given) -> Config:
    os.environ.setdefault("GOMP_SPINCOUNT", "10000")  # as the command line does: torch's idle threads starve others
    if isinstance(config, Mapping):
        place, folder = "config", Path()
        data = {"name": "run"} | copy.deepcopy(dict(config))
    elif isinstance(config, str | os.PathLike):
        path = find_config(os.fspath(config))
        place, folder = str(path), path.parent
        data = {"name": path.name.partition(".")[0]} | read_config(path)
    else:
        raise RolltapError(f"config: expected a path, a shipped config's name or a dict, found {config!r:.80}")
    agent = data.get("agent", {})
    if given.rollout is not None and isinstance(agent, dict):
        # Its name goes into the run's config.toml, which tells a later start whether it is the same run.
        function = given.rollout.func if isinstance(given.rollout, partial) else given.rollout
        named = function if hasattr(function, "__name__") else type(function)
        data["agent"] = agent | {"function": f"{named.__module__}:{named.__name__}"}
    if given.rows is not None:
        data.setdefault("tasks", {})  # so that a training on stored traces is measured on them
    return validated(Config, data, place, folder)


def _as_saved(report: dict[str, Any]) -> dict[str, Any]:
    """Convert a report to plain dicts and lists, as in report.json."""
    return dict(json.loads(json.dumps(report, default=msgspec.to_builtins)))
