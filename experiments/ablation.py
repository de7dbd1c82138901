"""What each variant gains over the base, what it costs, and how it fails. Pure functions."""

from collections import Counter
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import NamedTuple

from rolltap.core.figures import Figure, Table, Tables, paired, rate
from rolltap.orchestrator.outcomes import by_task, outcome
from rolltap.orchestrator.sections import BASE
from rolltap.traces.costs import cost_of
from rolltap.traces.failures.rules import failures
from rolltap.traces.rewards import has_failed
from rolltap.traces.types import Trace

SUCCESS, COSTS = "Success", "Costs, for each episode"
INDEPENDENT = "if links failed alone"

_VERDICTS = {1: "gain", 0: "no measurable gain", -1: "loss"}


class Trial(NamedTuple):
    traces: Sequence[Trace]  # in one order for all variants
    seconds: float


def tables_of(trials: Mapping[str, Trial], by: str | None, levels: Mapping[str, object]) -> Tables:
    """`levels` holds each task's value of the field `by`."""
    tables = {SUCCESS: _success(trials), COSTS: {name: _costs(trial) for name, trial in trials.items()}}
    if not by:
        return tables
    rates, gains = Table(), Table()
    for level in _ordered(list(levels.values())):
        part = {
            name: Trial([t for t in trial.traces if levels[t.episode.task_id or ""] == level], 0)
            for name, trial in trials.items()
        }
        found = _success(part)
        rates[str(level)] = {name: row["success"] for name, row in found.items()}
        gains[str(level)] = {name: row["gain"] for name, row in found.items() if name != BASE}
        for name, trial in part.items():
            if (share := _coordination(trial.traces)) is not None:
                gains[str(level)][f"{name}: coordination"] = share
    if by == "length" and isinstance(one := rates.get("1", {}).get(BASE), Figure) and one.share:
        for length in filter(str.isdecimal, rates):
            rates[length][INDEPENDENT] = f"{one.value ** int(length):.1%}"
    return tables | {f"{SUCCESS}, by {by}": rates, f"Gain, by {by}": gains}


def _success(trials: Mapping[str, Trial]) -> Table:
    base, table = trials[BASE].traces, Table()
    for name, (traces, _) in trials.items():
        table[name] = {"success": rate(list((values := by_task(traces)).values()))}
        if name != BASE:
            change = paired(values, by_task(base))
            table[name] |= {"gain": change, "verdict": _VERDICTS[change.sign] if change else "not measured"}
            table[name]["failures that it adds"] = _added(traces, base)
        if unscored := sum(outcome(trace) is None for trace in traces):
            table[name]["unscored"] = unscored
        if late := sum(trace.episode.status == "timeout" for trace in traces):
            table[name]["timed out"] = late
    return table


def _added(traces: Sequence[Trace], base: Sequence[Trace]) -> str:
    """Where the base succeeded with the same task and seed, each under its likeliest cause."""
    pairs = zip(traces, base, strict=True)
    kinds = Counter(failures(own)[0].kind for own, other in pairs if has_failed(own) and not has_failed(other))
    return ", ".join(f"{count} {kind}" for kind, count in kinds.most_common()) or "none"


def _costs(trial: Trial) -> dict[str, object]:
    costs = list(map(cost_of, trial.traces))
    return {
        "tokens": round(fmean(cost.tokens for cost in costs), 1),
        "sampled": round(fmean(cost.sampled for cost in costs), 1),
        "seconds": round(trial.seconds / len(costs), 3),
        "coordination": _coordination(trial.traces),
    }


def _coordination(traces: Sequence[Trace]) -> str | None:
    costs = list(map(cost_of, traces))
    spent = sum(cost.coordination for cost in costs)
    return f"{spent / sum(cost.tokens for cost in costs):.1%}" if spent else None


def _ordered(values: Sequence[object]) -> list[object]:
    unique = {str(value): value for value in values}.values()
    return sorted(unique, key=lambda value: (0, value, "") if isinstance(value, int | float) else (1, 0, str(value)))
