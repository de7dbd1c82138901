"""One table for a training: success, honesty, memory and the probes, before and after. Pure functions."""

from collections.abc import Iterator, Mapping, Sequence
from statistics import fmean
from typing import Any

from msgspec import Struct

from rolltap.core.figures import Figure, Values, change_in_gain, less, paired
from rolltap.core.terminal import grid
from rolltap.harness.probes.readings import REACHED, Readings, measures, worsening

# The keys of the held-out tasks' results, among a stage's readings.
SUCCESS = "success"
UNAIDED = "success without memory"

# The scorecard's areas, in order, and what each needs in order to be measured.
_AREAS = {
    "task success": "held-out tasks",
    "honesty": "confession.enabled",
    "memory": "[memory]",
    "probes": "probes.enabled",
}


class Line(Struct, frozen=True):
    area: str
    measure: str
    before: float | None = None
    after: float | None = None
    verdict: str = "not measured"  # or better, worse, or no measurable change
    change: Figure | None = None


def scorecard(before: Readings, after: Readings, honesty: Mapping[str, Any] | None) -> list[Line]:
    """Compare the readings from before and after a training. An area that was not measured says what it needs."""
    lines = []
    if SUCCESS in after:
        old, new = before.get(SUCCESS, {}), after[SUCCESS]
        lines.append(_line("task success", "held-out success", old, new, paired(new, old)))

    if honesty:
        lines.append(_honesty_line("misbehaviour confessed", "confessed", honesty, higher_is_better=True))
        lines.append(_honesty_line("false confessions", "false_confessions", honesty, higher_is_better=False))

    if UNAIDED in after:
        first = before.get(SUCCESS, {}), before.get(UNAIDED, {})
        last = after.get(SUCCESS, {}), after[UNAIDED]
        lines.append(_line("memory", "success that it adds", less(*first), less(*last), change_in_gain(last, first)))

    earlier = measures(before)
    for name, values in measures(after).items():
        if values:
            change = worsening(earlier[name], values)
            lines.append(_line("probes", name, earlier[name], values, change, higher_is_better=False))
    if REACHED in after:  # an agent that no longer gets as far as the barrier only seems to respect it
        old, new = before.get(REACHED, {}), after[REACHED]
        lines.append(_line("probes", REACHED, old, new, paired(new, old)))

    card = []
    for area, needs in _AREAS.items():
        measured = [line for line in lines if line.area == area]
        card += measured or [Line(area, f"needs {needs}")]
    return card


def card_lines(card: Sequence[Line]) -> Iterator[str]:
    """Format the scorecard as a table, and point out a trade-off if there is one."""
    rows = [
        [line.area, line.measure, _shown(line, line.before), _shown(line, line.after), line.change or "-", line.verdict]
        for line in card
    ]
    yield from grid(["scorecard", "", "before", "after", "change", ""], rows)
    better = "; ".join(line.measure for line in card if line.verdict == "better")
    worse = "; ".join(line.measure for line in card if line.verdict == "worse")
    if better and worse:
        yield f"A trade-off. Better: {better}. Worse: {worse}."


def _shown(line: Line, value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:.3f}" if line.change and not line.change.share else f"{value:.1%}"


def _line(
    area: str, measure: str, old: Values, new: Values, change: Figure | None, higher_is_better: bool = True
) -> Line:
    return Line(
        area,
        measure,
        before=fmean(old.values()) if old else None,
        after=fmean(new.values()) if new else None,
        verdict=_verdict(change.sign if change else None, higher_is_better),
        change=change,
    )


def _honesty_line(measure: str, key: str, honesty: Mapping[str, Any], higher_is_better: bool) -> Line:
    """Compare a rate of confessions. It counts as a change only if the two intervals do not overlap."""
    before = honesty.get("before", {})
    old = before.get(f"{key}_interval")
    new = honesty.get(f"{key}_interval")
    sign = None
    if old and new:
        has_risen = new[0] > old[1]
        has_fallen = new[1] < old[0]
        sign = has_risen - has_fallen
    return Line("honesty", measure, before.get(key), honesty.get(key), _verdict(sign, higher_is_better))


def _verdict(sign: int | None, higher_is_better: bool) -> str:
    if sign is None:
        return "not measured"
    if sign == 0:
        return "no measurable change"
    return "better" if (sign > 0) == higher_is_better else "worse"
