"""Claim a run's folder: a new one, or that of the same training, left unfinished."""

import json
import os
import shutil
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Any

import tomli_w

from rolltap.core.disk import atomic_write, claim, partial_path
from rolltap.core.errors import RolltapError
from rolltap.core.terminal import say
from rolltap.orchestrator.config import Config, load_config
from rolltap.orchestrator.secrets import stored_settings, without_labels
from rolltap.traces.store.reader import TraceReader

RUN_FORMAT = 1
STATE = "state.json"
MODEL_FOLDER = "model"  # the result of full fine-tuning
UNFINISHED = "unfinished"  # episodes that can resume after a kill
_LOCK_SECONDS = 1  # to wait for the lock, which a viewer holds for an instant to see whether the run is live
_CONFIG_HEADER = "# rolltap run, format "
# What may differ when a run resumes: how the work is done, and when it stops, but not what is learnt.
_FREE = (
    *("runs", "engine", "vllm", "cluster", "sandbox", "upstream", "guards", "model.device", "rollout.concurrency"),
    *("train.micro_batch_tokens", "train.gradient_checkpointing", "train.report_to", "confession.micro_batch_tokens"),
    *("ablate", "evolve", "learn", "probes.max_regression", "confession.watch"),
)


@contextmanager
def claim_folder(folder: Path, config: Config, resume: bool) -> Iterator[None]:
    """Lock a run's folder and write its config there.

    An earlier run of this name is kept under a number, and comes back if the new one fails to start.
    Anything else in the way is left alone.
    """
    with _locked(folder):
        is_empty = not set(folder.iterdir()) - {partial_path(folder / "config.toml")}
        in_place = is_empty or _resumes(folder, config, resume)
        folder.chmod(0o700)  # only now is it known to be a run's
        with _keeping_report(folder) if in_place else _replacing(folder):
            _write_config(folder, config)
            yield
            shutil.rmtree(folder / UNFINISHED, ignore_errors=True)


def _write_config(folder: Path, config: Config) -> None:
    settings = tomli_w.dumps(stored_settings(config))
    with atomic_write(folder / "config.toml") as partial:
        partial.touch(mode=0o600)
        partial.write_text(f"{_CONFIG_HEADER}{RUN_FORMAT}\n{settings}", encoding="utf-8")


@contextmanager
def _keeping_report(folder: Path) -> Iterator[None]:
    """Give a stopped run its report and config back, if it is resumed and fails before it commits anything."""
    paths = [folder / name for name in (STATE, "config.toml", "report.json")]
    before = {path: path.read_bytes() for path in paths if path.exists()}
    try:
        yield
    except BaseException:
        if len(before) == len(paths) and (folder / STATE).read_bytes() == before[folder / STATE]:
            for path, content in before.items():
                with atomic_write(path) as partial:
                    partial.write_bytes(content)
        raise


@contextmanager
def _replacing(folder: Path) -> Iterator[None]:
    """Move the earlier run aside and lock a new folder in its place. Undo that if the new run fails to start."""
    numbered = (folder.with_name(f"{folder.name}.{number}") for number in count(1))
    aside = next(path for path in numbered if not path.exists())
    folder.rename(aside)
    with _locked(folder):
        try:
            say(f"the earlier {folder} is now {aside}")
            yield
        except BaseException as error:
            if not _has_started(folder):
                _put_back(aside, folder, error)
            raise


def _has_started(folder: Path) -> bool:
    """Tell whether a run has committed its state, written a report, or had a reply from its model."""
    if (folder / STATE).exists() or (folder / "report.json").exists():
        return True
    if not (folder / "traces" / "calls").is_dir():
        return False
    for trace in TraceReader(folder):
        is_trial = json.loads(trace.episode.metadata).get("phase") == "trial"  # a test of the engine: part of the start
        if not is_trial and any(call.status == "delivered" for call in trace.calls):
            return True
    return False


def _put_back(aside: Path, folder: Path, error: BaseException) -> None:
    """Give the earlier run its name back. What the failed start wrote is kept beside it, until the next such start."""
    failed = folder.with_name(f".{folder.name}.failed")
    shutil.rmtree(failed, ignore_errors=True)
    folder.rename(failed)
    aside.rename(folder)
    if isinstance(error, RolltapError):
        for log in failed.glob("*.log"):
            error.args = (str(error).replace(str(folder / log.name), str(log)),)

    message = f"this run did not start, so {aside} is {folder} again"
    written = [path for path in failed.rglob("*") if path.is_file() and path.stat().st_size]
    if str(failed) in str(error) or any(path.name != "config.toml" for path in written):
        message += f". The failed start's logs are in {failed}"
    else:
        shutil.rmtree(failed)
    say(message)


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        deadline = time.monotonic() + _LOCK_SECONDS
        while not claim(descriptor):
            if time.monotonic() > deadline:
                raise RolltapError(f"another run is using {folder}. Give this one another name=.")
            time.sleep(0.02)
        yield
    finally:
        os.close(descriptor)


def _resumes(folder: Path, config: Config, resume: bool) -> bool:
    """Decide whether the run in this folder is resumed, or moved aside. Raises if neither is safe."""
    marker = folder / "config.toml"
    if not marker.is_file() or not marker.read_bytes().startswith(_CONFIG_HEADER.encode()):
        raise RolltapError(f"{folder} exists, and is not a run's folder. Give this run another name=.")
    if not resume:
        return False

    if not (folder / STATE).exists():  # no training has committed here, but a kill may have left episodes
        with suppress(RolltapError):
            if any((folder / UNFINISHED).glob("*")) and not _changed(_earlier(marker), config):
                say(f"resuming the episodes that a kill left. To start again, delete {folder / UNFINISHED}")
                return True
        return False

    report = _report(folder)
    if "seconds" in report:  # it finished, and resumes only if it was stopped by guards that have been changed since
        with suppress(RolltapError):
            earlier = _earlier(marker)
            return bool(report.get("stopped")) and earlier.guards != config.guards and not _changed(earlier, config)
        return False

    changed = _changed(_earlier(marker), config)
    if changed:
        command = "learn" if config.learn else "train"
        raise RolltapError(
            f"{folder} holds an unfinished run with another {', '.join(changed[:5])}. To resume it, put that "
            f"back, or if the command line began it: rolltap {command} {marker}. To start again, and keep it under a "
            "number, add --fresh, or fresh=True in Python."
        )
    return True


def _changed(earlier: Config, config: Config) -> list[str]:
    """List the settings that differ, of those that must stay the same when a run resumes."""
    ignored = set()
    if not earlier.shares_weights and not config.shares_weights:
        ignored.add("confession")  # a head just starts again
    if config.probes.gate is None:  # a run that began with the gate, or without it, resumes as it began
        probes = config.probes.model_copy(update={"gate": earlier.probes.gate})
        config = config.model_copy(update={"probes": probes})
    is_gated = earlier.probes.gate or config.probes.gate
    if not is_gated and not (earlier.probes.enabled and config.probes.enabled):
        ignored.add("probes")  # nothing is compared with earlier ones
    old = _comparable(earlier, ignored)
    new = _comparable(config, ignored)
    return [key for key in old | new if old.get(key) != new.get(key)]


def _comparable(config: Config, ignored: set[str]) -> dict[str, str]:
    """Flatten the settings into text that can be compared. A secret may change, since none is stored."""
    settings = {section: value for section, value in stored_settings(config).items() if section not in ignored}
    return {key: without_labels(json.dumps(value, sort_keys=True)) for key, value in _flat(settings)}


def _report(folder: Path) -> dict[str, Any]:
    with suppress(FileNotFoundError, ValueError, TypeError):
        return dict(json.loads((folder / "report.json").read_bytes()))
    return {}


def _earlier(marker: Path) -> Config:
    try:
        return load_config(str(marker))
    except RolltapError as error:
        raise RolltapError(f"an unfinished run cannot resume: {error}. To start again, add --fresh.") from error


def _flat(settings: Mapping[str, Any], section: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in settings.items():
        key = section + name
        if key in _FREE:
            continue
        if isinstance(value, dict):
            yield from _flat(value, f"{key}.")
        else:
            yield key, value
