"""A table's figures as a picture, each with its interval."""

from importlib.util import find_spec
from pathlib import Path

from rolltap.core.figures import Figure, Table
from rolltap.core.terminal import say

_COLOURS = ("#1f6feb", "#d1242f", "#1a7f37", "#9a6700", "#8250df", "#57606a")


def draw(path: Path, table: Table, what: str, across: str = "", lines: bool = False) -> None:
    """Rows go across, and each column that holds figures is a series."""
    if not find_spec("matplotlib"):
        return say("no plot was drawn: `pip install matplotlib` gives one")
    from matplotlib import rc_context
    from matplotlib.figure import Figure as Picture

    series: dict[str, dict[int, Figure]] = {}
    for at, row in enumerate(table.values()):
        for name, cell in row.items():
            if isinstance(cell, Figure):
                series.setdefault(name, {})[at] = cell
    cells = [cell for points in series.values() for cell in points.values()]
    scale = 100 if all(cell.share for cell in cells) else 1
    with rc_context({"text.parse_math": False}):  # names are users' text
        picture = Picture(figsize=(7, 3.6), dpi=130, layout="constrained")
        axes = picture.subplots()
        for number, (name, points) in enumerate(series.items()):
            shift, colour = 0.08 * (number - (len(series) - 1) / 2), _COLOURS[number % len(_COLOURS)]
            across_at, own = [at + shift for at in points], points.values()
            axes.vlines(across_at, [scale * f.low for f in own], [scale * f.high for f in own], colour, linewidth=1)
            axes.plot(across_at, [scale * f.value for f in own], "o-" if lines else "o", color=colour, label=name)
        axes.axhline(0, color="#9aa5b1", linewidth=1, zorder=0)
        axes.set_xticks(range(len(table)), list(table))
        unit = "" if scale == 1 else ", points" if any(cell.signed for cell in cells) else ", %"
        axes.set(xlabel=across, ylabel=what + unit, xlim=(-0.5, len(table) - 0.5))
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(axis="y", alpha=0.3)
        if len(series) > 1:
            axes.legend(frameon=False)
        picture.savefig(path)
    say(f"plot: {path}")
