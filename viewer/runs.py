"""Find runs, and read their curves and settings. A run may be live, and any of its files may be damaged."""

import json
import tomllib
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from rolltap.core.errors import RolltapError, describe
from rolltap.core.user_files import read_text
from rolltap.traces.store.parquet import TABLES

_HIDDEN = ("agent.env", "agent.files")  # settings whose values may hold a key


def find_runs(roots: Sequence[Path]) -> dict[str, Path]:
    """Find the runs under these roots, by name. A root is a run, a trace folder, or a folder of either."""
    found: dict[Path, None] = {}
    for root in roots:
        if not root.is_dir():
            raise RolltapError(f"{root} is not a folder. Name a trace folder, a run, or a folder of runs.")
        runs = [root] if _is_run(root) else filter(_is_run, sorted(root.iterdir()))
        found |= dict.fromkeys(_home(path.resolve()) for path in runs)
    names = [path.name for path in found]
    return {path.name if names.count(path.name) == 1 else str(path): path for path in found}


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

    def headline(self) -> dict[str, Any]:
        report = self._report
        state = self._state
        if state.get("stopped"):
            progress = "stopped"
        elif "seconds" in report:
            progress = "finished"
        else:
            progress = "unfinished"
        return {
            "trained": bool(state) or (self._folder / "metrics.jsonl").exists(),
            "progress": progress if state else None,
            "stopped": state.get("stopped"),
            "model": _at(self._config, "model.name"),
            "tasks": self._tasks(),
            "step": _number(state, "step"),
            "steps": _number(self._config, "train.steps"),
            "kept": _number(state, "kept"),
            "seconds": _number(state, "seconds"),
            "before": _number(state, "heldout.0.reward") if state else _number(report, "heldout.before"),
            "after": _number(report, "heldout.after"),
            "confessed": _number(report, "honesty.confessed"),
            "false_confessions": _number(report, "honesty.false_confessions"),
        }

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

        heldout_so_far = {step: _at(stats, "reward") for step, stats in _by_step(self._state, "heldout")}
        curves["heldout"] = _by_step(self._report, "heldout_by_step") or list(heldout_so_far.items())
        curves["validation"] = _by_step(self._state, "validation")
        for name in ("cheated", "confessed"):
            curves[name] = [(step, _at(shares, name)) for step, shares in _by_step(self._report, "honesty.by_step")]
        for row in metrics:
            for kind in ("sets", "metrics"):
                named = _at(row, kind)
                if isinstance(named, dict):
                    for name, value in named.items():
                        curves.setdefault(f"{kind}/{name}", []).append((_number(row, "step"), value))
        return {name: sorted(filter(_is_numeric, points)) for name, points in curves.items()}

    def _tasks(self) -> Any:
        sets = _at(self._config, "tasks.sets")
        if sets and isinstance(sets, list):
            return ", ".join(str(_at(task_set, "name")) for task_set in sets)
        source = _at(self._config, "tasks.source")
        if source == "shell" and _at(self._config, "agent.function"):
            return None  # the tasks came from Python
        return source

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


def _by_step(value: Any, path: str) -> list[tuple[int, Any]]:
    found = _at(value, path)
    if not isinstance(found, dict):
        return []
    return [(int(step), item) for step, item in found.items() if step.isdecimal()]


def _flat(settings: Mapping[str, Any], section: str = "") -> Iterator[tuple[str, str]]:
    for name, value in settings.items():
        if isinstance(value, dict) and not (section + name).endswith(_HIDDEN):
            yield from _flat(value, f"{section}{name}.")
        else:
            shown = sorted(value) if isinstance(value, dict) else value
            yield section + name, shown if isinstance(shown, str) else json.dumps(shown, default=str)
