"""No figure is built on the few episodes that a fault spared."""

import openai
import pytest

import rolltap
import scripted
from rolltap.orchestrator import collector
from rolltap.traces.types import Episode, Score, Trace


def test_an_evaluation_that_lost_37_of_40_episodes_is_an_error(tmp_path):
    async def rollout(task, episode):
        if task["n"] >= 3:
            raise ConnectionError("the shop is down")
        async with openai.AsyncOpenAI(base_url=episode.base_url, api_key=episode.api_key) as client:
            await client.chat.completions.create(model="any", messages=[scripted.user("Hi.")])
        return 1

    config = {"runs": tmp_path, "model": {"name": scripted.MODEL}}
    config["engine"] = {"kind": f"{scripted.__file__}:open_engine"}
    with pytest.raises(rolltap.RolltapError, match=r"37 of 40 episodes are unscored.*the shop is down"):
        rolltap.evaluate(config, tasks=[{"n": n, "split": "heldout"} for n in range(40)], rollout=rollout)
    assert not (tmp_path / "run-eval" / "report.json").exists()


def episodes(scored, unscored, task_set="a"):
    episode = Episode(episode_id="e", status="done", metadata=f'{{"set": "{task_set}"}}')
    return [Trace(episode, scores=(Score(value=value),)) for value in [1] * scored + [None] * unscored]


def test_half_of_the_episodes_must_be_scored_in_all_and_in_each_set():
    collector.require_mostly_scored(episodes(20, 20))
    collector.require_mostly_scored(episodes(40, 0) + episodes(0, 1, "tiny"))
    with pytest.raises(rolltap.RolltapError, match="21 of 40 episodes are unscored"):
        collector.require_mostly_scored(episodes(19, 21))
    with pytest.raises(rolltap.RolltapError, match="9 of 10 episodes of the set b are unscored"):
        collector.require_mostly_scored(episodes(40, 0) + episodes(1, 9, "b"))
