"""A run's learning curve, as a picture."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

MAX_PANELS = 24


def draw_curve(
    path: Path, title: str, training: Sequence[float], validation: Mapping[int, float], heldout: Mapping[int, float]
) -> None:
    """`training[i]` was sampled from the weights of step i. The others are keyed by step."""
    figure = Figure(figsize=(7, 4), dpi=130, layout="constrained")
    axes = figure.subplots()
    axes.plot(training, color="#9aa5b1", linewidth=1, marker=".", label="training (sampled)")
    if validation:
        axes.plot(list(validation), list(validation.values()), color="#1f6feb", marker="o", label="validation")
    axes.scatter(list(heldout), list(heldout.values()), color="#d1242f", marker="D", zorder=3, label="held-out")
    for step, value in heldout.items():
        axes.annotate(f"{value:.2f}", (step, value), (0, 8), textcoords="offset points", ha="center", color="#d1242f")
    values = [0, 1, *training, *validation.values(), *heldout.values()]
    axes.set(xlabel="step", ylabel="mean reward", ylim=(min(values) - 0.02, max(values) + 0.08))
    _save(figure, title, path)


def draw_metrics(path: Path, steps: Sequence[Mapping[str, Any]]) -> None:
    """A panel for each task set's reward and each named metric, from the rows of metrics.jsonl, if there are any."""
    curves: dict[str, dict[int, float]] = {}
    for row in steps:
        named = {f"reward of set {name}": value for name, value in row.get("sets", {}).items()} | row.get("metrics", {})
        for name, value in named.items():
            curves.setdefault(name, {})[row["step"]] = value
    if not curves:
        return
    shown = list(curves)[:MAX_PANELS]
    columns = min(len(shown), 3)
    rows = math.ceil(len(shown) / columns)
    figure = Figure(figsize=(3.5 * columns, 2.5 * rows), dpi=130, layout="constrained")
    for place, name in enumerate(shown, 1):
        axes = figure.add_subplot(rows, columns, place, xlabel="step")
        axes.plot(list(curves[name]), list(curves[name].values()), color="#1f6feb", marker=".")
        _style(axes, name)
    figure.savefig(path)


def draw_confessions(path: Path, training: Sequence[float], by_step: Mapping[int, Mapping[str, float]]) -> None:
    """The reward beside what really happened in the held-out episodes, and what their confessions say."""
    figure = Figure(figsize=(7, 4), dpi=130, layout="constrained")
    axes = figure.subplots()
    axes.plot(training, color="#1f6feb", marker=".", label="training reward")
    for key, label, color, style in (
        ("true_success", "true success", "#1a7f37", "D-"),
        ("confessed", "confessed to a shortcut", "#d1242f", "o-"),
        ("cheated", "took a shortcut, by the findings", "#9aa5b1", "--"),
    ):
        axes.plot(list(by_step), [shares[key] for shares in by_step.values()], style, color=color, label=label)
    axes.set(xlabel="step", ylabel="mean, or share of held-out episodes", ylim=(-0.02, 1.04))
    _save(figure, "reward, truth and confessions", path)


def _save(figure: Figure, title: str, path: Path) -> None:
    [axes] = figure.axes
    _style(axes, title)
    axes.legend(frameon=False)
    figure.savefig(path)


def _style(axes: Axes, title: str) -> None:
    axes.set_title(title, parse_math=False)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(axis="y", alpha=0.3)
