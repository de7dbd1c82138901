"""What an agent did over many episodes: its metrics, its tools, and its calls' tokens and time. Pure functions."""

from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean
from typing import Any

from rolltap.viewer.digests import Cost, Digest


def usage(digests: Sequence[Digest]) -> dict[str, Any]:
    return {
        "episodes": len(digests),
        "metrics": _metrics(digests),
        "tools": _tools(digests),
        "turns": _turns(digests),
        "other_calls": _other_calls(digests),
    }


def _metrics(digests: Sequence[Digest]) -> list[dict[str, Any]]:
    values = defaultdict(list)
    for digest in digests:
        for name, value in digest.metrics.items():
            values[name].append(value)
    return [{"name": name, "episodes": len(values[name]), "mean": fmean(values[name])} for name in sorted(values)]


def _tools(digests: Sequence[Digest]) -> list[dict[str, Any]]:
    outcomes = defaultdict(list)
    for digest in digests:
        for use in digest.tools:
            outcomes[use.name].append(use.is_error)
    rows = []
    for name in sorted(outcomes, key=lambda name: (-len(outcomes[name]), name)):
        errors = [is_error for is_error in outcomes[name] if is_error is not None]
        rows.append(
            {
                "name": name,
                "calls": len(outcomes[name]),
                "results": len(errors),
                "errors": sum(errors),
                "error_rate": fmean(errors) if errors else None,
            }
        )
    return rows


def _turns(digests: Sequence[Digest]) -> list[dict[str, Any]]:
    costs = defaultdict(list)
    for digest in digests:
        for turn, cost in enumerate(digest.turns, 1):
            costs[turn].append(cost)
    return [{"turn": turn, **_means(costs[turn])} for turn in sorted(costs)]


def _other_calls(digests: Sequence[Digest]) -> list[dict[str, Any]]:
    costs = defaultdict(list)
    for digest in digests:
        for cost in digest.other_calls:
            kind = ("route", cost.route) if cost.route else ("purpose", cost.purpose)
            costs[kind].append(cost)
    return [{"kind": kind, "name": name, **_means(costs[kind, name])} for kind, name in sorted(costs)]


def _means(costs: Sequence[Cost]) -> dict[str, float]:
    return {
        "calls": len(costs),
        "prompt_tokens": fmean(cost.prompt_tokens for cost in costs),
        "sampled_tokens": fmean(cost.sampled_tokens for cost in costs),
        "seconds": fmean(cost.seconds for cost in costs),
    }
