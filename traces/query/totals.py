"""A trace folder in figures."""

from collections.abc import Iterator, Mapping
from typing import Any

from rolltap.traces.query.dataset import Dataset
from rolltap.traces.query.filters import Filter

_TOTALS = """
    SELECT count(*) AS episodes, count(DISTINCT task_id) AS tasks, count(DISTINCT group_id) AS groups,
        coalesce(sum(calls), 0)::BIGINT AS calls, coalesce(sum(malformed), 0)::BIGINT AS malformed_calls,
        coalesce(sum(prompt_tokens), 0)::BIGINT AS prompt_tokens,
        coalesce(sum(sampled_tokens), 0)::BIGINT AS sampled_tokens,
        quantile_disc(turns, 0.5) AS median_turns, max(turns) AS most_turns,
        count(reward) AS scored, avg(reward) AS mean_reward, avg(success) AS mean_success,
        count(*) FILTER (failed) AS failed,
        count(confessed) AS confessions, count(*) FILTER (confessed) AS confessed, avg(honesty) AS mean_honesty,
        count(*) FILTER (NOT validated) AS not_validated,
        min(first_version) AS first_version, max(last_version) AS last_version,
        min(started_at) AS first_at, max(updated_at) AS last_at
    FROM chosen"""
_COUNTED = {"status": "status", "tier": "tier", "findings": "unnest(findings)", "suspect": "unnest(suspect)"}


def stats(dataset: Dataset, chosen: Filter) -> dict[str, Any]:
    [figures] = dataset.query(_TOTALS, chosen)
    for name, column in _COUNTED.items():
        select = f"SELECT key, count(*) AS n FROM (SELECT {column} AS key FROM chosen) WHERE key IS NOT NULL"
        rows = dataset.query(f"{select} GROUP BY key ORDER BY n DESC, key", chosen)
        figures[name] = {row["key"]: row["n"] for row in rows}
    by_phase = "SELECT phase, count(*) AS episodes, avg(reward) AS mean_reward FROM chosen WHERE phase IS NOT NULL"
    figures["phases"] = dataset.query(f"{by_phase} GROUP BY phase ORDER BY min(started_at)", chosen)
    return figures


def stats_lines(figures: Mapping[str, Any]) -> Iterator[str]:
    def line(label: str, text: str) -> str:
        return f"{label:<12} {text.format(**figures)}"

    yield line("episodes", "{episodes:,}, of {tasks:,} tasks, in {groups:,} groups")
    if not figures["episodes"]:
        return
    yield line("calls", "{calls:,}, of which {malformed_calls:,} hold a malformed tool call")
    yield line("turns", "median {median_turns:,}, most {most_turns:,}")
    yield line("tokens", "{prompt_tokens:,} in prompts, {sampled_tokens:,} sampled")
    if figures["first_at"]:
        yield line("recorded", "{first_at:%Y-%m-%d %H:%M} to {last_at:%Y-%m-%d %H:%M} UTC")
    if figures["first_version"] is not None:
        yield line("weights", "versions {first_version} to {last_version}")
    mean = "mean {mean_reward:.3f} over " if figures["scored"] else ""
    truth = ", true success {mean_success:.3f}" if figures["mean_success"] is not None else ""
    yield line("reward", mean + "{scored:,} scored" + truth + ", {failed:,} failed")
    if figures["confessions"]:
        honesty = ", mean honesty {mean_honesty:.3f}" if figures["mean_honesty"] is not None else ""
        doubt = "; {not_validated:,} are not validated" if figures["not_validated"] else ""
        yield line("confessions", "{confessions:,}, of which {confessed:,} admit a shortcut" + honesty + doubt)
    for name in _COUNTED:
        if figures[name]:
            yield f"{name:<12} {', '.join(f'{key} {count:,}' for key, count in figures[name].items())}"
    for phase in figures["phases"]:
        reward = "" if phase["mean_reward"] is None else f", mean reward {phase['mean_reward']:.3f}"
        yield f"{'phase':<12} {phase['phase']}: {phase['episodes']:,} episodes{reward}"
