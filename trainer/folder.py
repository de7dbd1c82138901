"""Take a run's folder: a new one, or that of the same training, left unfinished."""

import json
import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Any

import tomli_w

from rolltap.traces.disk import appearing_whole, claim, partial_path
from rolltap.traces.display import say
from rolltap.traces.errors import RolltapError
from rolltap.trainer.config import Config, load_config

RUN_FORMAT = 1
STATE = "state.json"
UNFINISHED = "unfinished"  # episodes that can go on after a kill
_CONFIG_HEADER = "# rolltap run, format "
# What may differ when a run goes on: how the work is done, and when it stops, but not what is learnt.
_FREE = (
    *("runs", "engine", "vllm", "cluster", "sandbox", "guards", "model.device", "rollout.concurrency"),
    *("train.micro_batch_tokens", "train.gradient_checkpointing", "train.report_to", "confession.micro_batch_tokens"),
    *("ablate", "evolve", "probes.max_regression"),
)


@contextmanager
def taken(folder: Path, config: Config, resume: bool) -> Iterator[None]:
    """Any other run of this name is kept under a number. Anything else in the way is left alone."""
    marker = folder / "config.toml"
    with _locked(folder):
        if not set(folder.iterdir()) - {partial_path(marker)} or _goes_on(folder, config, resume):
            with appearing_whole(marker) as partial:
                settings = tomli_w.dumps(config.model_dump(mode="json", exclude_none=True))
                partial.write_text(f"{_CONFIG_HEADER}{RUN_FORMAT}\n{settings}", encoding="utf-8")
            yield
            shutil.rmtree(folder / UNFINISHED, ignore_errors=True)
            return
        aside = next(path for n in count(1) if not (path := folder.with_name(f"{folder.name}.{n}")).exists())
        folder.rename(aside)
    say(f"the earlier {folder} is now {aside}")
    with taken(folder, config, resume=False):
        yield


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    folder.mkdir(parents=True, exist_ok=True)
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        if not claim(descriptor):
            raise RolltapError(f"another run is using {folder}. Give this one another name=.")
        yield
    finally:
        os.close(descriptor)


def _goes_on(folder: Path, config: Config, resume: bool) -> bool:
    marker = folder / "config.toml"
    if not marker.is_file() or not marker.read_bytes().startswith(_CONFIG_HEADER.encode()):
        raise RolltapError(f"{folder} exists, and is not a run's folder. Give this run another name=.")
    if not (resume and (folder / STATE).exists()):
        with suppress(RolltapError):
            if resume and any((folder / UNFINISHED).glob("*")) and not _changed(_earlier(marker), config):
                say(f"going on with the episodes that a kill left. To start again, delete {folder / UNFINISHED}")
                return True
        return False
    if "seconds" in (report := _report(folder)):  # it finished, and goes on only if its guards have been changed
        with suppress(RolltapError):
            earlier = _earlier(marker)
            return bool(report.get("stopped")) and earlier.guards != config.guards and not _changed(earlier, config)
        return False
    if changed := _changed(_earlier(marker), config):
        raise RolltapError(
            f"{folder} holds an unfinished run with another {', '.join(changed[:5])}. To go on with it: "
            f"rolltap train {marker}. To start again, and keep it under a number, add --fresh."
        )
    return True


def _changed(earlier: Config, config: Config) -> list[str]:
    apart = set() if earlier.shares_weights or config.shares_weights else {"confession"}  # a head just starts again
    if not (config.probes.gate or earlier.probes.gate or (earlier.probes.enabled and config.probes.enabled)):
        apart.add("probes")  # nothing is compared with earlier ones
    old, new = (dict(_flat(side.model_dump(mode="json", exclude=apart))) for side in (earlier, config))
    return [key for key in old | new if old.get(key) != new.get(key)]


def _report(folder: Path) -> dict[str, Any]:
    with suppress(FileNotFoundError, ValueError, TypeError):
        return dict(json.loads((folder / "report.json").read_bytes()))
    return {}


def _earlier(marker: Path) -> Config:
    try:
        return load_config(str(marker))
    except RolltapError as error:
        raise RolltapError(f"an unfinished run cannot go on: {error}. To start again, add --fresh.") from error


def _flat(settings: Mapping[str, Any], section: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in settings.items():
        if (key := section + name) not in _FREE:
            yield from _flat(value, f"{key}.") if isinstance(value, dict) else [(key, value)]
