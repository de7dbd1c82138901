"""The breakdown of a folder's failures."""

import asyncio
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

from msgspec.structs import asdict

from rolltap.core.errors import RolltapError
from rolltap.traces.failures.horizon import success_by_length
from rolltap.traces.failures.judge import Judge, refined
from rolltap.traces.failures.kinds import KINDS, Failure, excerpt
from rolltap.traces.query.dataset import Dataset
from rolltap.traces.query.filters import Filter

JUDGE_CALLS = 8  # at once


def failed_episodes(dataset: Dataset, chosen: Filter) -> dict[str, Failure]:
    """Classify the chosen episodes that failed. Returns their failures by episode id, newest first."""
    dataset.prepare(chosen, classify=True)
    select = "SELECT episode_id, failure, failure_call, failure_evidence FROM chosen WHERE failure IS NOT NULL"
    rows = (row.values() for row in dataset.query(f"{select} ORDER BY started_at DESC", chosen))
    return {key: Failure(*rest) for key, *rest in rows}


async def judged(dataset: Dataset, found: dict[str, Failure], judge: Judge, most: int) -> tuple[int, Counter[str]]:
    """Have the judge refine up to `most` failures, in place. Returns how many it was asked about, and its errors."""
    keys = [key for key, failure in found.items() if KINDS[failure.kind].by != "facts"][:most]
    errors: Counter[str] = Counter()
    waiting = (
        trace for start in range(0, len(keys), 50) for trace in dataset.reader.read(keys[start : start + 50], ids=False)
    )

    async def work() -> None:
        for trace in waiting:
            key = trace.episode.episode_id
            try:
                found[key] = await refined(trace, found[key], judge)
            except RolltapError as error:
                errors[str(error)] += 1

    await asyncio.gather(*(work() for _ in range(JUDGE_CALLS)))
    return len(keys), errors


def failure_groups(dataset: Dataset, chosen: Filter) -> list[dict[str, Any]]:
    """List the groups of the chosen failures, each with its count and its newest example.

    The largest come first, and the unnamed last. `Dataset.prepare` must have classified the folder.
    """
    rows = dataset.query(
        """SELECT failure_group, count(*) AS episodes, arg_max(
            {'episode_id': episode_id, 'call_id': failure_call, 'evidence': failure_evidence}, (started_at, episode_id)
        ) AS example
        FROM chosen JOIN grouped USING (symptoms) GROUP BY failure_group""",
        chosen,
    )
    groups = [asdict(dataset.grouping.groups[row.pop("failure_group")]) | row for row in rows]
    return sorted(groups, key=lambda group: (not group["named"], -group["episodes"], group["name"]))


def breakdown(dataset: Dataset, chosen: Filter, found: Mapping[str, Failure]) -> dict[str, Any]:
    counts = Counter(failure.kind for failure in found.values())
    [total] = dataset.query("SELECT count(*) AS n FROM chosen", chosen)
    group_ids = {key: group.id for key, group in dataset.groups_of(found).items()}
    return {
        "episodes": total["n"],
        "failed": len(found),
        "groups": failure_groups(dataset, chosen),
        "kinds": [{"kind": kind, "category": KINDS[kind].category, "episodes": n} for kind, n in counts.most_common()],
        "by_length": [point._asdict() for point in success_by_length(dataset, chosen)],
        "failures": [
            {"episode_id": key, "failure_group": group_ids.get(key)} | asdict(failure) for key, failure in found.items()
        ],
    }


def breakdown_lines(report: Mapping[str, Any], examples: int) -> Iterator[str]:
    failed = report["failed"]
    yield f"{failed:,} of {report['episodes']:,} episodes failed"
    for group in report["groups"]:
        yield f"\n{group['episodes']:,} ({group['episodes'] / failed:.1%}): {group['name']}"
        yield f"    {group['description']} --failure-group {group['id']}"
        members = [failure for failure in report["failures"] if failure["failure_group"] == group["id"]]
        yield from map(_example_line, members[:examples])
    if report["kinds"]:
        yield "\nby kind: " + ", ".join(f"{row['kind']} {row['episodes']:,}" for row in report["kinds"])
    for row in report["kinds"]:
        of_kind = [failure for failure in report["failures"] if failure["by_judge"] and failure["kind"] == row["kind"]]
        if of_kind:
            yield f"\n{row['kind']} ({row['category']}), by the judge: {len(of_kind):,}"
            yield from map(_example_line, of_kind[:examples])
    if len(report["by_length"]) > 1:
        yield f"\n{'length':>6} {'episodes':>9} {'success':>8} {'95% interval':>16} {'if steps were independent':>26}"
        for point in report["by_length"]:
            low, high = point["interval"]
            cells = f"{point['length']:>6} {point['episodes']:>9,} {point['success']:>8.1%}"
            interval = f"{low:.1%} to {high:.1%}"
            yield f"{cells} {interval:>16} {point['independent']:>26.1%}"


def _example_line(failure: Mapping[str, Any]) -> str:
    place = f"episode {failure['episode_id']}"
    if failure["call_id"]:
        place += f", call {failure['call_id']}"
    return f"    {place}: {excerpt(failure['evidence'], 100)}".removesuffix(": ")
