"""Kill `rolltap learn` ten times at random moments, under traffic, and check what it resumes with.

    python benchmarks/online/kills.py DATA [--seed 0]

Half of the kills take the learner alone, and half its gateways too. The client goes on with its next request.
"""

import asyncio
import json
import random
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from itertools import cycle
from pathlib import Path

import aiohttp

from banking import Row, data_parser, read_rows
from figures import row, table
from learner import Learner
from rolltap.gateway.versions.record import read_versions
from rolltap.traces.rewards import reward
from rolltap.traces.samples import task_calls
from rolltap.traces.store.check import check
from rolltap.traces.store.reader import TraceReader

KILLS = 10
WINDOW = 50  # seconds after it serves, within which each kill falls. The trainer takes some of them to load
# Short steps and a short validation, so that kills fall in every stage.
QUICK = ["rollout.tasks_per_step=3", "train.validate_every=1", "learn.canary_tasks=3", "learn.canary_share=0.5"]
VALIDATION_ROWS = 20


async def send(learner: Learner, http: aiohttp.ClientSession, rows: Iterator[Row], acked: dict[str, bool]) -> None:
    """Send requests until cancelled. `acked` gets each episode that was answered, and whether its score was too."""
    while True:
        with suppress(aiohttp.ClientError):
            reply = await learner.ask(http, next(rows))
            acked[reply.episode_id] = False
            await learner.score(http, reply.episode_id, float(reply.is_right))
            acked[reply.episode_id] = True
        await asyncio.sleep(0.15)


async def kill_and_resume(learner: Learner, rows: Iterator[Row], rng: random.Random) -> dict[str, bool]:
    acked: dict[str, bool] = {}
    table("kill", "after seconds", "step", "promoted", "canary", "the first 8 replies afterwards are of")
    async with aiohttp.ClientSession() as http:
        await learner.start(http)
        try:
            for kill in range(1, KILLS + 1):
                sending = asyncio.create_task(send(learner, http, rows, acked))
                await asyncio.sleep(seconds := rng.uniform(0, WINDOW))
                await learner.kill(with_gateways=kill % 2 == 0)
                sending.cancel()
                left = read_versions(learner.run)
                step = json.loads((learner.run / "state.json").read_text())["step"]

                await learner.start(http)
                replies = await asyncio.gather(*(learner.ask(http, next(rows)) for _ in range(8)))
                acked |= {reply.episode_id: False for reply in replies}
                traces = TraceReader(learner.run).read([reply.episode_id for reply in replies])
                answered = sorted({task_calls(trace)[0].weight_version for trace in traces})
                canary = left.canary and left.canary.number
                row(kill, seconds, step, left.serving.number, canary, answered)
                if not set(answered) <= {left.serving.number, canary}:
                    raise SystemExit("it resumed with another version than it had promoted")
        finally:
            await learner.stop()
    return acked


def main() -> None:
    parser = data_parser(__doc__)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    published = read_rows(arguments.data, "train", arguments.first)
    learner = Learner(Path("build/online/kills"), published[:VALIDATION_ROWS], [*QUICK, *arguments.set])
    acked = asyncio.run(kill_and_resume(learner, cycle(published[VALIDATION_ROWS:]), random.Random(arguments.seed)))

    traces = {trace.episode.episode_id: trace for trace in TraceReader(learner.run).read(list(acked))}
    steps = [json.loads(line) for line in (learner.run / "trained.jsonl").read_text().splitlines()]
    trained = Counter(episode_id for step in steps for episode_id in step["episodes"])
    passed = {version.number for version in read_versions(learner.run).versions if version.stage != "refused"}
    faults = {
        "replies lost": sum(key not in traces or not task_calls(traces[key]) for key in acked),
        "scores lost": sum(is_scored and reward(traces[key]) is None for key, is_scored in acked.items()),
        "episodes trained twice": sum(count > 1 for count in trained.values()),
        "calls by an unchecked version": sum(
            call.weight_version not in passed for trace in traces.values() for call in trace.calls
        ),
        "damaged files": len(check(TraceReader(learner.run)).problems),
    }
    print(
        f"\n{len(acked)} replies, {len(trained)} episodes trained in {len(steps)} steps, {len(passed)} versions served"
    )
    table("fault", "count")
    for name, count in faults.items():
        row(name, count)
    if any(faults.values()):
        raise SystemExit(1)


if __name__ == "__main__":
    main()
