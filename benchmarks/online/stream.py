"""Stream Banking77 through `rolltap learn`, each request once, and measure success and latency.

    python benchmarks/online/stream.py DATA [--scores true|shuffled|inverted] [--rate 4]

Requests arrive at random, whether or not the earlier ones are answered. The first and the last few get no score, so
they give the success before and after, and the latency with no training.
`shuffled` gives each episode the score of a random earlier one. `inverted` turns the scores round from midway on.
"""

import asyncio
import random
import time
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean, quantiles

import aiohttp

from banking import Row, data_parser, read_rows
from figures import row, table
from learner import VALIDATION_ROWS, Learner, Reply
from rolltap.core.statistics import wilson
from rolltap.gateway.versions.record import read_versions
from rolltap.traces.samples import task_calls
from rolltap.traces.store.reader import TraceReader

UNSCORED = 200  # requests at each end, and in each point of the curve


async def stream(learner: Learner, rows: Sequence[Row], scores: str, rate: float) -> list[Reply]:
    """Any call that fails ends the benchmark."""
    rng = random.Random(0)
    earned: list[float] = []

    async def request(place: int) -> Reply:
        reply = await learner.ask(http, rows[place])
        value = float(reply.is_right)
        earned.append(value)
        if scores == "shuffled":
            value = rng.choice(earned[-UNSCORED:-1] or [0.0])
        elif scores == "inverted" and place >= len(rows) // 2:
            value = 1 - value
        if UNSCORED <= place < len(rows) - UNSCORED:
            await learner.score(http, reply.episode_id, value)
        return reply

    async with aiohttp.ClientSession() as http:
        await learner.start(http)
        try:
            while read_versions(learner.run).serving.validation is None:
                await asyncio.sleep(0.5)
            requests = []
            async with asyncio.TaskGroup() as group:
                for place in range(len(rows)):
                    requests.append(group.create_task(request(place)))
                    await asyncio.sleep(rng.expovariate(rate))
        finally:
            await learner.stop()
    return [request.result() for request in requests]


def success(replies: Sequence[Reply]) -> str:
    right = sum(reply.is_right for reply in replies)
    low, high = wilson(right, len(replies)) or (0, 1)
    return f"{right / len(replies):.1%} ({low:.0%} to {high:.0%})"


def report(learner: Learner, replies: Sequence[Reply]) -> None:
    table("requests", "success")
    for start in [*range(0, len(replies) - 2 * UNSCORED + 1, UNSCORED), len(replies) - UNSCORED]:
        row(f"{start + 1} to {start + UNSCORED}", success(replies[start : start + UNSCORED]))

    table("latency in ms", "median", "95%", "99%", "longest")
    periods = {"before": replies[:UNSCORED], "training": replies[UNSCORED:-UNSCORED], "after": replies[-UNSCORED:]}
    for name, some in periods.items():
        milliseconds = [1000 * reply.seconds for reply in some]
        cuts = quantiles(milliseconds, n=100, method="inclusive")
        row(name, *(round(value) for value in (cuts[49], cuts[94], cuts[98], max(milliseconds))))

    versions = read_versions(learner.run)
    table("version", "validation", "live reward", "scored", "stages")
    for version in versions.versions:
        stages = ", ".join(decision.stage for decision in version.decisions)
        row(version.number, version.validation, version.live_reward, version.live_episodes, stages)
    print(f"\nepisodes: {versions.traffic}")

    # By the traces, and not by the learner's own account: which versions answered, and what was promoted by then.
    worse = 0
    for trace in TraceReader(learner.run).read([reply.episode_id for reply in replies]):
        [call] = task_calls(trace)
        promoted = [v for v in versions.versions if v.number < call.weight_version and v.stage == "retired"]
        served = versions.numbered(call.weight_version)
        assert served and served.validation is not None
        worse += served.stage == "refused" or any(served.validation < (v.validation or 0) for v in promoted)
    print(f"calls answered by a version that is worse on validation than an earlier promoted one: {worse}")


def main() -> None:
    parser = data_parser(__doc__)
    parser.add_argument("--scores", choices=("true", "shuffled", "inverted"), default="true")
    parser.add_argument("--rate", type=float, default=4, help="requests a second")
    arguments = parser.parse_args()
    published = read_rows(arguments.data, "train", arguments.first)
    rows = published[VALIDATION_ROWS:] + read_rows(arguments.data, "test", arguments.first)
    random.Random(0).shuffle(rows)

    folder = Path("build/online", arguments.scores)
    learner = Learner(folder, published[:VALIDATION_ROWS], arguments.set)
    started = time.monotonic()
    replies = asyncio.run(stream(learner, rows, arguments.scores, arguments.rate))
    print(f"{len(replies)} requests in {(time.monotonic() - started) / 60:.1f} minutes, and no failed call")
    report(learner, replies)
    first, last = (fmean(reply.is_right for reply in some) for some in (replies[:UNSCORED], replies[-UNSCORED:]))
    print(f"gain: {100 * (last - first):+.1f} points")


if __name__ == "__main__":
    main()
