"""From traffic in a trace folder to a step's episodes."""

from datetime import timedelta

import pytest
from msgspec.structs import replace

from folders import played
from rolltap.orchestrator.config import RolloutSettings
from rolltap.traces.rewards import reward
from rolltap.traces.store.compact import Compactor
from rolltap.traces.store.reader import TraceReader
from rolltap.traces.store.writer import TraceWriter
from rolltap.traces.types import Score, now
from rolltap.trainer.advantages import build_batch
from rolltap.trainer.data.sft import Unusable
from rolltap.trainer.learning import traffic as traffic_module
from rolltap.trainer.learning.rollouts import TrafficRollouts
from rolltap.trainer.learning.traffic import (
    SURPLUS,
    TOO_OLD,
    TRAINED,
    TRAINED_IN_PART,
    UNDER_WAY,
    UNSCORED,
    WAITING,
    Traffic,
)


def admit(trace):
    if trace.episode.task_id == "reserved":
        raise Unusable("are reserved")


class Folder:
    def __init__(self, path, monkeypatch):
        self.path = path
        self.writer = TraceWriter(path)
        self.later = timedelta(seconds=2)
        monkeypatch.setattr(traffic_module, "now", lambda: now() + self.later)
        self.start()

    def start(self, trained=(), needs_scores=True):
        self.traffic = Traffic(TraceReader(self.path), trained, timedelta(seconds=60), admit, needs_scores)
        settings = RolloutSettings(tasks_per_step=2, group_size=2)
        self.rollouts = TrafficRollouts(self.traffic, settings, between_steps=lambda: [1, 2])

    async def add(self, key, reward=1.0, asked=None, version=2, **labels):
        labels = {"status": "open"} | labels
        await self.writer.append(played(key, reward, asked=asked or key, version=version, **labels))

    async def score(self, key, value, **fields):
        await self.writer.append([Score(episode_id=key, value=value, **fields)])

    def counts(self):
        self.traffic.poll()
        self.rollouts.choose(recent=[1, 2])
        return dict(+self.traffic.counts)

    def take(self):
        assert self.counts().get(WAITING, 0) >= 4
        return {trace.episode.episode_id: trace for trace in self.rollouts.take(1)}


@pytest.fixture
async def folder(tmp_path, monkeypatch):
    folder = Folder(tmp_path, monkeypatch)
    yield folder
    await folder.writer.close()


async def test_a_task_that_repeats_is_a_group_and_the_others_are_compared_with_each_other(folder):
    for key, value, asked in ("a", 10, "same"), ("b", 11, "same"), ("c", 1, None), ("d", 0, None):
        await folder.add(key, value, asked)
    batch = build_batch(list(folder.take().values()))
    assert {row.sample.episode_id: round(row.advantage, 2) for row in batch.trained} == {
        "a": -0.71,
        "b": 0.71,
        "c": 0.71,
        "d": -0.71,
    }


async def test_rewards_of_different_tiers_are_not_compared(folder):
    for key, tier in zip("abcd", ["tests", "tests", "judge", "judge"], strict=True):
        await folder.add(key, None)
        await folder.score(key, 1.0 if tier == "judge" else 0.0, tier=tier)
    assert build_batch(list(folder.take().values())).trained == []


async def test_scores_may_come_late_twice_or_never_and_no_episode_is_trained_twice(folder):
    for key in "abcde":
        await folder.add(key, None)
    assert folder.counts() == {UNDER_WAY: 5}
    folder.later = timedelta(days=1)
    assert len(folder.traffic.poll()) == 5 and folder.counts() == {UNSCORED: 5}

    for key in "abcd":
        await folder.score(key, 0.0)
    assert folder.counts() == {UNSCORED: 1, WAITING: 4}
    await folder.score("a", 1.0)
    taken = folder.take()
    assert {key: reward(trace) for key, trace in taken.items()} == {"a": 1, "b": 0, "c": 0, "d": 0}

    for key in "abcd":
        await folder.score(key, 0.5)
    await folder.writer.close()
    Compactor(folder.path).compact()
    assert folder.counts() == {UNSCORED: 1, TRAINED: 4}
    folder.start(trained=taken)
    assert folder.counts() == {UNSCORED: 1, TRAINED: 4}
    assert {arrival.reward for arrival in folder.traffic.by_version[2]} == {0.5, None}


async def test_a_flood_of_one_task_gets_one_groups_share(folder, capsys):
    for number in range(50):
        await folder.add(f"flood{number}", 1e15 * (number % 2), asked="flood")
    assert folder.counts() == {WAITING: 2, SURPLUS: 48}
    assert "repeats 1 task, too few to fill a step" in capsys.readouterr().out
    await folder.add("a")
    await folder.add("b", 0.0)
    assert sorted(folder.take()) == ["a", "b", "flood48", "flood49"]


async def test_what_is_left_out_is_counted_by_its_cause(folder):
    await folder.add("stale", version=0)
    await folder.add("kept", task_id="reserved")
    await folder.add("broken", status="error")
    await folder.add("ours", metadata='{"phase": "validation", "step": 0}')
    assert folder.counts() == {TOO_OLD: 1, "are reserved": 1, "were lost to a fault": 1}


async def test_a_call_that_the_engine_failed_is_no_zero_unless_a_retry_made_it_good(folder):
    for key in "lost", "retried":
        row, first, second, score = played(key, 0.0, asked=key, said=["one", "two"], version=2, status="open")
        failed = replace(second, call_id="failed", status="failed")
        await folder.writer.append([row, first, failed, *([second] if key == "retried" else []), score])
    assert folder.counts() == {WAITING: 1, "were lost to a fault": 1}
    assert {arrival.episode_id: arrival.reward for arrival in folder.traffic.by_version[2]} == {
        "lost": None,
        "retried": 0,
    }


async def test_an_episode_is_admitted_again_as_a_step_takes_it(folder):
    for key in "abcd":
        await folder.add(key)
    folder.counts()
    await folder.add("a", task_id="reserved")
    assert sorted(trace.episode.episode_id for trace in folder.rollouts.take(1)) == ["b", "c", "d"]


async def test_a_score_does_not_reach_the_turns_that_came_after_it(folder):
    row, first, second = played("long", None, said=["one", "two"], version=2, status="open")
    await folder.writer.append([row, first, Score(episode_id="long", value=1.0)])
    await folder.writer.append([replace(second, started_at=now() + timedelta(milliseconds=1))])
    for key in "abc":
        await folder.add(key)
    assert [call.call_id for call in folder.take()["long"].calls] == ["long.0"]
    assert folder.counts() == {TRAINED: 3, TRAINED_IN_PART: 1}

    _, _, later = played("a", None, said=["one", "two"], version=2)
    await folder.writer.append([later, Score(episode_id="a", value=0.0)])
    assert folder.counts() == {TRAINED: 2, TRAINED_IN_PART: 2}


async def test_an_episode_with_only_its_turns_scored_waits_until_it_is_over(folder):
    await folder.add("a", None)
    await folder.score("a", 1.0, turn_id="a.0")
    assert folder.counts() == {UNDER_WAY: 1}
    folder.later = timedelta(seconds=61)
    assert folder.counts() == {WAITING: 1}


async def test_with_a_teacher_an_episode_needs_no_score(folder):
    folder.start(needs_scores=False)
    await folder.add("a", None, status="done")
    assert folder.counts() == {WAITING: 1}
