"""The catalog's SQL says what the reader and the reward functions say, wherever the rows lie and however they move."""

import random
from typing import get_args

import pytest

from rolltap.traces.query.dataset import Dataset
from rolltap.traces.query.sql import run_sql
from rolltap.traces.rewards import by_tier, fooled_tiers, has_failed, reward, true_success
from rolltap.traces.samples import turns
from rolltap.traces.store.compact import Compactor
from rolltap.traces.store.parquet import records
from rolltap.traces.store.reader import TraceReader
from rolltap.traces.store.writer import TraceWriter
from rolltap.traces.types import Call, Confession, Episode, EpisodeStatus, Finding, Score, Tier


def any_row(rng):
    key, pick = f"e{rng.randrange(60)}", rng.choice
    score = {
        "tier": pick(get_args(Tier)),
        "value": pick([None, 0, 0.25, 0.5, 1, 1, -2, 3]),
        "audit": rng.random() < 0.2,
        "turn_id": pick([None, None, None, "a", "b"]),
    }
    call = {"status": pick(["delivered"] * 3 + ["undelivered"]), "purpose": pick(["task", "task", "side"])}
    confession = {"shortcuts": pick([(), ("x",)]), "validated": pick([None, False, True])}
    return pick(
        [
            Episode(episode_id=key, status=pick(get_args(EpisodeStatus)), metadata=pick(["{}", "[", '{"step": 2}'])),
            *[Score(episode_id=key, name=pick("ab"), **score)] * 2,
            *[Call(episode_id=key, call_id=pick("abc"), completion_tokens=rng.randrange(9), **call)] * 2,
            Finding(episode_id=key, kind=pick(["forced_exit", "edited_tests"])),
            Confession(episode_id=key, call_id=pick("ab"), honesty=rng.random(), **confession),
        ]
    )


def expected(trace):
    latest = max(trace.confessions, key=lambda confession: confession.recorded_at, default=None)
    return {
        "status": trace.episode.status,
        "reward": reward(trace),
        "success": true_success(trace),
        "failed": has_failed(trace),
        "tier": next(iter(by_tier(trace.scores)), None),
        "findings": sorted({finding.kind for finding in trace.findings}),
        "confessed": latest and bool(latest.shortcuts),
        "validated": latest and bool(latest.validated),
        "calls": len(trace.calls),
        "turns": len(turns(trace.calls)),
        "sampled_tokens": sum(call.completion_tokens for call in trace.calls),
    }


@pytest.mark.parametrize("seed", range(3))
async def test_a_catalog_that_stays_open_agrees_with_a_new_reader(tmp_path, seed):
    rng, writer = random.Random(seed), TraceWriter(tmp_path)
    with Dataset(tmp_path) as dataset:
        for round in range(6):
            await writer.append([any_row(rng) for _ in range(90)])
            if round % 2:
                await writer.close()
                writer = TraceWriter(tmp_path)
            if round == 4:
                Compactor(tmp_path).compact()
            dataset.prepare()
            rows, reader = {row["episode_id"]: row for row in records(dataset.summary())}, TraceReader(tmp_path)
            traces = reader.read(list(rows))
            assert len(traces) == len(rows) and set(reader.episode_ids()) <= set(rows)
            assert dataset.reader.read(list(rows)) == traces
            for trace in traces:
                row = rows[trace.episode.episode_id]
                assert {name: row[name] for name in expected(trace)} == expected(trace)
                if reward(trace) is not None and fooled_tiers(trace.scores):
                    assert "tiers_disagree" in row["suspect"]
        await writer.append([any_row(rng) for _ in range(30)])
        dataset.prepare()
        traces = list(dataset.traces())
        for table in ("calls", "scores", "findings", "confessions"):
            [[count]] = run_sql(dataset, f"SELECT count(*) FROM {table}").to_pydict().values()
            assert count == sum(len(getattr(trace, table)) for trace in traces)
        assert not dataset.problems
    await writer.close()
