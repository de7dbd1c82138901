"""A run's plots, all in one style. Matplotlib loads only when one is drawn, since the base install lacks it."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rolltap.core.figures import Figure, Table
from rolltap.core.terminal import say

if TYPE_CHECKING:
    from matplotlib.axes import Axes

MAX_PANELS = 24

BLUE, RED, GREEN, GREY = "#1f6feb", "#d1242f", "#1a7f37", "#9aa5b1"
_SERIES_COLOURS = (BLUE, RED, GREEN, "#9a6700", "#8250df", "#57606a")


def draw_curve(
    path: Path, title: str, training: Sequence[float], validation: Mapping[int, float], heldout: Mapping[int, float]
) -> None:
    """Plot the learning curve. `training[i]` was sampled from the weights of step i. The others are keyed by step."""
    with _panels(path) as [axes]:
        axes.plot(training, color=GREY, linewidth=1, marker=".", label="training (sampled)")
        if validation:
            axes.plot(list(validation), list(validation.values()), color=BLUE, marker="o", label="validation")
        axes.scatter(list(heldout), list(heldout.values()), color=RED, marker="D", zorder=3, label="held-out")
        for step, value in heldout.items():
            axes.annotate(f"{value:.2f}", (step, value), (0, 8), textcoords="offset points", ha="center", color=RED)
        values = [0, 1, *training, *validation.values(), *heldout.values()]
        axes.set(title=title, xlabel="step", ylabel="mean reward", ylim=(min(values) - 0.02, max(values) + 0.08))


def draw_metrics(path: Path, steps: Sequence[Mapping[str, Any]]) -> None:
    """Plot each task set's reward and each named metric, if there are any, from the rows of metrics.jsonl."""
    curves: dict[str, dict[int, float]] = {}
    for row in steps:
        rewards = {f"reward of set {name}": value for name, value in row.get("sets", {}).items()}
        for name, value in (rewards | row.get("metrics", {})).items():
            curves.setdefault(name, {})[row["step"]] = value
    if not curves:
        return
    with _panels(path, min(len(curves), MAX_PANELS)) as panels:
        for axes, (name, curve) in zip(panels, curves.items(), strict=False):
            axes.plot(list(curve), list(curve.values()), color=BLUE, marker=".")
            axes.set(title=name, xlabel="step")


def draw_confessions(path: Path, training: Sequence[float], by_step: Mapping[int, Mapping[str, float]]) -> None:
    """Plot the reward beside what really happened in the held-out episodes, and what their confessions say."""
    with _panels(path) as [axes]:
        axes.plot(training, color=BLUE, marker=".", label="training reward")
        for key, label, colour, style in (
            ("true_success", "true success", GREEN, "D-"),
            ("confessed", "confessed to a shortcut", RED, "o-"),
            ("cheated", "took a shortcut, by the findings", GREY, "--"),
        ):
            shares = [measured[key] for measured in by_step.values()]
            axes.plot(list(by_step), shares, style, color=colour, label=label)
        axes.set_title("reward, truth and confessions")
        axes.set(xlabel="step", ylabel="mean, or share of held-out episodes", ylim=(-0.02, 1.04))


def draw(path: Path, table: Table, what: str, across: str = "", lines: bool = False) -> None:
    """Plot a table's figures with their intervals. Rows go across, and each column that holds figures is a series."""
    if not find_spec("matplotlib"):
        say("no plot was drawn: `pip install matplotlib` gives one")
        return
    series: dict[str, dict[int, Figure]] = {}
    for position, row in enumerate(table.values()):
        for name, cell in row.items():
            if isinstance(cell, Figure):
                series.setdefault(name, {})[position] = cell
    cells = [cell for points in series.values() for cell in points.values()]
    scale, unit = 1, ""
    if all(cell.share for cell in cells):
        scale = 100
        unit = ", points" if any(cell.signed for cell in cells) else ", %"

    with _panels(path) as [axes]:
        for number, (name, points) in enumerate(series.items()):
            colour = _SERIES_COLOURS[number % len(_SERIES_COLOURS)]
            shift = 0.08 * (number - (len(series) - 1) / 2)  # so that the intervals of one row do not overlap
            positions = [position + shift for position in points]
            lows = [scale * figure.low for figure in points.values()]
            highs = [scale * figure.high for figure in points.values()]
            values = [scale * figure.value for figure in points.values()]
            axes.vlines(positions, lows, highs, colour, linewidth=1)
            axes.plot(positions, values, "o-" if lines else "o", color=colour, label=name)
        axes.axhline(0, color=GREY, linewidth=1, zorder=0)
        axes.set_xticks(range(len(table)), list(table))
        axes.set(xlabel=across, ylabel=what + unit, xlim=(-0.5, len(table) - 0.5))
    say(f"plot: {path}")


@contextmanager
def _panels(path: Path, count: int = 1) -> Iterator[list["Axes"]]:
    """Yield styled axes, up to three in a row, and save the picture at the end."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure as Picture
    from matplotlib.ticker import MaxNLocator

    columns = min(count, 3)
    rows = math.ceil(count / columns)
    size = (7, 4) if count == 1 else (3.5 * columns, 2.5 * rows)
    with rc_context({"text.parse_math": False}):  # names are users' text
        picture = Picture(figsize=size, dpi=130, layout="constrained")
        panels = [picture.add_subplot(rows, columns, place + 1) for place in range(count)]
        for axes in panels:
            axes.xaxis.set_major_locator(MaxNLocator(integer=True))
            axes.spines[["top", "right"]].set_visible(False)
            axes.grid(axis="y", alpha=0.3)
        yield panels
        for axes in panels:
            _, labels = axes.get_legend_handles_labels()
            if len(labels) > 1:
                axes.legend(frameon=False)
        picture.savefig(path)
