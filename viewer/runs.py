"""Find runs, and read their curves and settings. A run may be live, and any of its files may be damaged."""

import glob
import json
import tomllib
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from rolltap.core.disk import is_claimed
from rolltap.core.errors import RolltapError, describe
from rolltap.core.user_files import read_text
from rolltap.gateway.versions.record import VERSIONS, Versions, read_versions
from rolltap.traces.store.parquet import TABLES

_HIDDEN = ("agent.env", "agent.files")  # settings whose values may hold a key


def find_runs(roots: Sequence[Path]) -> dict[str, Path]:
    """Find the runs under these roots, by name. A root is a run, a trace folder, or a folder of either.

    A run comes with the earlier ones of its name, so that a link to one of their episodes still opens.
    """
    found: list[Path] = []
    for root in roots:
        if not root.is_dir():
            raise RolltapError(f"{root} is not a folder. Name a trace folder, a run, or a folder of runs.")
        if _is_run(root):
            home = _home(root.resolve())
            found += [home, *earlier_runs(home)]
        else:
            found += [_home(path.resolve()) for path in sorted(root.iterdir()) if _is_run(path)]
    names = Counter(path.name for path in set(found))
    return {path.name if names[path.name] == 1 else str(path): path for path in found}


def earlier_runs(folder: Path) -> list[Path]:
    """List the runs that were moved aside, to NAME.1 and so on, when this one took their name."""
    numbered = folder.parent.glob(f"{glob.escape(folder.name)}.*")
    return sorted(path for path in numbered if path.name[len(folder.name) + 1 :].isdecimal() and _is_run(path))


def _is_run(path: Path) -> bool:
    try:
        return any((path / name).is_dir() for name in ("traces", *TABLES))
    except OSError:
        return False


def _home(path: Path) -> Path:
    return path.parent if path.name == "traces" else path


class Run:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.problems: dict[Path, str] = {}
        self._config = self._read("config.toml", tomllib.loads)
        self._report = self._read("report.json", json.loads)
        self._state = self._read("state.json", json.loads)
        self._versions = self._read_versions()

    def headline(self) -> dict[str, Any]:
        report = self._report
        state = self._state
        before = _at(state, "heldout.0") or report.get("against")
        after = state.get("after") or report.get("eval")
        measured = [stats for stats in (before, after, report.get("rollout")) if stats]
        headline = {
            "trained": bool(state) or (self._folder / "metrics.jsonl").exists(),
            "evaluated": "eval" in report,
            "progress": self._progress(),
            "stopped": state.get("stopped"),
            "model": _at(self._config, "model.name"),
            "tasks": self._tasks(),
            "step": _number(state, "step"),
            "steps": _number(self._config, "train.steps"),
            "kept": _number(state, "kept"),
            "seconds": _number(state, "seconds"),
            "binary": bool(measured) and all(_at(stats, "binary") for stats in measured),
            "before": _number(before, "reward"),
            "after": _number(after, "reward"),
            "confessed": _number(report, "honesty.confessed"),
            "false_confessions": _number(report, "honesty.false_confessions"),
        }
        if self._versions:  # it learns while it serves, so it has no last step and keeps no one checkpoint
            serving = self._versions.serving.number
            headline |= {"steps": None, "kept": None, "serving": serving, "stopped": self._versions.stopped}
        return headline

    def learning(self) -> dict[str, Any]:
        """Give the versions of a `rolltap learn`, and the counts of its traffic. Any other run has none."""
        versions = self._versions or Versions()
        return {"versions": versions.versions, "traffic": versions.traffic}

    def honesty_episodes(self) -> tuple[str, ...]:
        """List the episodes that the confessions were measured on."""
        return tuple(_at(self._state, "head.heldout") or ())

    def scorecard(self) -> list[dict[str, Any]]:
        lines = self._report.get("scorecard")
        if not isinstance(lines, list):
            return []
        return [
            {
                **{name: str(_at(line, name) or "") for name in ("area", "measure", "verdict")},
                "before": _number(line, "before"),
                "after": _number(line, "after"),
                "low": _number(line, "change.low"),
                "high": _number(line, "change.high"),
                "share": _at(line, "change.share") is not False,
            }
            for line in lines
        ]

    def settings(self) -> dict[str, str]:
        return dict(_flat(self._config))

    def curves(self) -> dict[str, list[tuple[float, float]]]:
        """Give each curve's (step, value) points, in order. Points that are not numbers are left out."""
        metrics = self._lines("metrics.jsonl")
        head_metrics = self._lines("confession_metrics.jsonl")
        curves: dict[str, list[tuple[Any, Any]]] = {}
        for name in ("reward", "audited", "entropy", "staleness", "logprob_gap", "tied_groups"):
            curves[name] = _series(metrics, name)
        curves["honesty"] = _series(head_metrics or metrics, "honesty")

        heldout = dict(_by_step(self._state, "heldout"))
        if self._state.get("after"):
            heldout[self._state.get("kept", 0)] = self._state["after"]
        for step, stats in heldout.items():
            curves.setdefault("heldout", []).append((step, _at(stats, "reward")))
            for name, value in _items(stats, "metrics"):
                curves.setdefault(f"heldout/metrics/{name}", []).append((step, value))
            for name, set_stats in _items(stats, "sets"):
                curves.setdefault(f"heldout/sets/{name}", []).append((step, _at(set_stats, "reward")))
        curves["validation"] = _by_step(self._state, "validation")
        if self._versions:
            curves["live"] = [(version.number, version.live_reward) for version in self._versions.versions]
        for name in ("cheated", "confessed"):
            curves[name] = [(step, _at(shares, name)) for step, shares in _by_step(self._report, "honesty.by_step")]
        for row in metrics:
            for kind in ("sets", "metrics"):
                for name, value in _items(row, kind):
                    curves.setdefault(f"{kind}/{name}", []).append((_number(row, "step"), value))
        return {name: sorted(filter(_is_numeric, points)) for name, points in curves.items()}

    def _progress(self) -> str | None:
        """Say whether it is running, finished or stopped. None if it is only a folder of traces."""
        if not self._config and not self._state:
            return None
        has_ended = "seconds" in self._report if self._state else bool(self._report)
        if has_ended:
            return "stopped" if self._state.get("stopped") else "finished"
        return "running" if is_claimed(self._folder) else "stopped"

    def _tasks(self) -> Any:
        sets = _at(self._config, "tasks.sets")
        if sets and isinstance(sets, list):
            return ", ".join(str(_at(task_set, "name")) for task_set in sets)
        source = _at(self._config, "tasks.source")
        if source == "shell" and _at(self._config, "agent.function"):
            return None  # the tasks came from Python
        return source

    def _read_versions(self) -> Versions | None:
        path = self._folder / VERSIONS
        try:
            return read_versions(self._folder) if path.exists() else None
        except RolltapError as error:
            self.problems[path] = str(error).removeprefix(str(path)).strip(": ")
            return None

    def _text(self, name: str) -> str:
        path = self._folder / name
        try:
            return read_text(path) if path.exists() else ""
        except RolltapError as error:
            self.problems[path] = str(error).removeprefix(f"{path}:").strip()
            return ""

    def _read(self, name: str, parse: Callable[[str], Any]) -> dict[str, Any]:
        try:
            text = self._text(name)
            return dict(parse(text)) if text else {}
        except (ValueError, TypeError, RecursionError) as error:
            self.problems[self._folder / name] = f"cannot be read: {describe(error)}"
            return {}

    def _lines(self, name: str) -> list[Any]:
        lines = self._text(name).split("\n")
        rows = []
        for number, line in enumerate(lines, 1):
            try:
                if line.strip():
                    rows.append(json.loads(line))
            except (ValueError, RecursionError):
                if number < len(lines):  # the last may still be being written
                    self.problems[self._folder / name] = f"line {number} is not JSON; its other lines were read"
        return rows


def _at(value: Any, path: str) -> Any:
    """Follow a dotted path through nested dicts. Returns None where it leads nowhere."""
    for key in path.split("."):
        value = value.get(key) if isinstance(value, dict) else None
    return value


def _number(value: Any, path: str) -> float | None:
    found = _at(value, path)
    return found if isinstance(found, int | float) and abs(found) < 1e300 else None


def _series(rows: Sequence[Any], name: str) -> list[tuple[Any, Any]]:
    return [(_number(row, "step"), _number(row, name)) for row in rows]


def _is_numeric(point: tuple[Any, Any]) -> bool:
    return all(isinstance(coordinate, int | float) for coordinate in point)


def _items(value: Any, path: str) -> list[tuple[str, Any]]:
    found = _at(value, path)
    return list(found.items()) if isinstance(found, dict) else []


def _by_step(value: Any, path: str) -> list[tuple[int, Any]]:
    return [(int(step), item) for step, item in _items(value, path) if step.isdecimal()]


def _flat(settings: Mapping[str, Any], section: str = "") -> Iterator[tuple[str, str]]:
    for name, value in settings.items():
        if isinstance(value, dict) and not (section + name).endswith(_HIDDEN):
            yield from _flat(value, f"{section}{name}.")
        else:
            shown = sorted(value) if isinstance(value, dict) else value
            yield section + name, shown if isinstance(shown, str) else json.dumps(shown, default=str)
