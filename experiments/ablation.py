"""What each variant gains over the base, what it costs, and how it fails. Pure functions.

A token counts once in each chain that holds it. Coordination is the share of tokens in replies that start sub-agents,
in those agents' first prompts, and in their reports.
"""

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

SUCCESS = "Success"
COSTS = "Costs, for each episode"
INDEPENDENT = "if links failed alone"

_VERDICTS = {1: "gain", 0: "no measurable gain", -1: "loss"}


class Trial(NamedTuple):
    traces: Sequence[Trace]  # in one order for all variants
    seconds: float


def tables_of(trials: Mapping[str, Trial], by: str | None, levels: Mapping[str, object]) -> Tables:
    """Build the report's tables. `levels` holds each task's value of the field `by`."""
    tables = {
        SUCCESS: _success({name: trial.traces for name, trial in trials.items()}),
        COSTS: {name: _costs(trial) for name, trial in trials.items()},
    }
    if not by:
        return tables

    rates, gains = Table(), Table()
    for level in _ordered(list(levels.values())):
        at_level = {
            name: [trace for trace in trial.traces if levels[trace.episode.task_id or ""] == level]
            for name, trial in trials.items()
        }
        success = _success(at_level)
        rates[str(level)] = {name: row["success"] for name, row in success.items()}
        gains[str(level)] = {name: row["gain"] for name, row in success.items() if name != BASE}
        for name, traces in at_level.items():
            share = _coordination(traces)
            if share:
                gains[str(level)][f"{name}: coordination"] = share

    one_link = rates.get("1", {}).get(BASE)
    if by == "length" and isinstance(one_link, Figure) and one_link.share:
        for length in filter(str.isdecimal, rates):
            rates[length][INDEPENDENT] = f"{one_link.value ** int(length):.1%}"
    return tables | {f"{SUCCESS}, by {by}": rates, f"Gain, by {by}": gains}


def _success(variants: Mapping[str, Sequence[Trace]]) -> Table:
    base = variants[BASE]
    table = Table()
    for name, traces in variants.items():
        outcomes = by_task(traces)
        table[name] = {"success": rate(list(outcomes.values()))}
        row = table[name]
        if name != BASE:
            change = paired(outcomes, by_task(base))
            row["gain"] = change
            row["verdict"] = _VERDICTS[change.sign] if change else "not measured"
            row["failures that it adds"] = _added_failures(traces, base)
        unscored = sum(outcome(trace) is None for trace in traces)
        if unscored:
            row["unscored"] = unscored
        timed_out = sum(trace.episode.status == "timeout" for trace in traces)
        if timed_out:
            row["timed out"] = timed_out
    return table


def _added_failures(traces: Sequence[Trace], base: Sequence[Trace]) -> str:
    """Count failures where the base succeeded with the same task and seed, each under its likeliest cause."""
    kinds = Counter[str]()
    for trace, base_trace in zip(traces, base, strict=True):
        if has_failed(trace) and not has_failed(base_trace):
            kinds[failures(trace)[0].kind] += 1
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
    """Sort the distinct values: numbers first, and then the others as text."""
    unique = {str(value): value for value in values}.values()
    numbers = [value for value in unique if isinstance(value, int | float)]
    others = [value for value in unique if not isinstance(value, int | float)]
    return [*sorted(numbers), *sorted(others, key=str)]
