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


def breakdown(dataset: Dataset, chosen: Filter, found: Mapping[str, Failure]) -> dict[str, Any]:
    counts = Counter(failure.kind for failure in found.values())
    [total] = dataset.query("SELECT count(*) AS n FROM chosen", chosen)
    return {
        "episodes": total["n"],
        "failed": len(found),
        "kinds": [{"kind": kind, "category": KINDS[kind].category, "episodes": n} for kind, n in counts.most_common()],
        "by_length": [point._asdict() for point in success_by_length(dataset, chosen)],
        "failures": [{"episode_id": key} | asdict(failure) for key, failure in found.items()],
    }


def breakdown_lines(report: Mapping[str, Any], examples: int) -> Iterator[str]:
    yield f"{report['failed']:,} of {report['episodes']:,} episodes failed"
    for row in report["kinds"]:
        share = row["episodes"] / report["failed"]
        yield f"\n{row['kind']} ({row['category']}): {row['episodes']:,}, {share:.1%}"
        of_kind = [failure for failure in report["failures"] if failure["kind"] == row["kind"]]
        for failure in of_kind[:examples]:
            place = f"episode {failure['episode_id']}"
            if failure["call_id"]:
                place += f", call {failure['call_id']}"
            if failure["by_judge"]:
                place += ", by the judge"
            yield f"    {place}: {excerpt(failure['evidence'], 100)}".removesuffix(": ")
    if len(report["by_length"]) > 1:
        yield f"\n{'length':>6} {'episodes':>9} {'success':>8} {'95% interval':>16} {'if steps were independent':>26}"
        for point in report["by_length"]:
            low, high = point["interval"]
            cells = f"{point['length']:>6} {point['episodes']:>9,} {point['success']:>8.1%}"
            interval = f"{low:.1%} to {high:.1%}"
            yield f"{cells} {interval:>16} {point['independent']:>26.1%}"
