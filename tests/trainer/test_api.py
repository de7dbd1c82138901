"""`rolltap.train` on a tiny random model: a function as the agent, a warm-up, and a user's algorithm and backend."""

import json
import tomllib
from collections import Counter
from pathlib import Path

import agents
import datasets
import openai
import pytest

import rolltap
import tiny_runs
from rolltap.traces.store.reader import TraceReader
from rolltap.trainer.checkpoints import Checkpoints
from rolltap.viewer.runs import Run
from tiny_runs import lines, report, weights

pytestmark = pytest.mark.xdist_group("tiny_runs")

DR_GRPO = f"{Path(__file__).parents[2]}/examples/algorithm/dr_grpo.py:DrGRPO"
ROWS = [{"question": f"Pick, number {n}.", "split": "train" if n < 8 else "heldout"} for n in range(12)]
PICK = {"type": "json_schema", "json_schema": {"name": "pick", "schema": {"enum": ["cat", "dog", "fish", "horse"]}}}


@pytest.fixture(scope="module")
def home(tiny_model, tmp_path_factory, quick_gateways):
    return tiny_runs.prepare(tmp_path_factory.mktemp("api"), tiny_model)


def config_of(home, name, **sections):
    config = {
        "name": name,
        "runs": home / "runs",
        "model": {"name": str(home / "model")},
        "rollout": {"tasks_per_step": 4, "group_size": 6, "temperature": 2},
        "train": {"steps": 2, "learning_rate": 0.03, "lora_rank": 4},
        "guards": {"collapse": False},
    }
    return config | {key: config.get(key, {}) | value for key, value in sections.items()}


def picking(wanted):
    client = openai.AsyncOpenAI(api_key="none")

    async def rollout(task, episode):
        own = client.with_options(base_url=episode.base_url, api_key=episode.api_key)
        messages = [{"role": "user", "content": task["question"]}]
        reply = await own.chat.completions.create(model="any", messages=messages, response_format=PICK)
        picked = json.loads(reply.choices[0].message.content)
        return {"reward": picked == wanted, "letters": len(picked)}

    return rollout


@pytest.fixture(scope="module")
def learnt(home):
    config = config_of(home, "learnt", train={"steps": 8})
    return rolltap.train(config, tasks=datasets.Dataset.from_list(ROWS), rollout=picking("horse"))


def test_a_function_is_trained_and_its_metrics_reach_the_report_and_the_curves(home, learnt):
    folder = home / "runs" / "learnt"
    assert {"format": 1} | learnt == report(folder)
    assert learnt["heldout"]["before"] < 0.5 and learnt["heldout"]["after"] == 1
    assert (learnt["metrics"]["letters"]["after"], learnt["sandbox"]) == (5, "unconfined")
    steps = lines(folder / "metrics.jsonl")
    assert max(step["logprob_gap"] for step in steps) < 1e-4
    assert Run(folder).curves()["metrics/letters"] == [(step["step"], step["metrics"]["letters"]) for step in steps]
    assert (folder / "metrics.png").read_bytes().startswith(b"\x89PNG")


def test_sft_comes_first_is_reported_apart_and_learns_no_heldout_episode(home, learnt, capsys):
    sft = {"traces": home / "runs" / "learnt" / "traces", "steps": 8, "learning_rate": 0.03}
    config = config_of(home, "warm", sft=sft, train={"steps": 1, "learning_rate": 1e-6})
    heldout = rolltap.train(config, tasks=ROWS, rollout=picking("horse"))["heldout"]
    assert heldout == {"n": 4, "before": learnt["heldout"]["before"], "after_sft": 1, "after": 1}
    assert "left out 8 that are of validation or held-out tasks" in capsys.readouterr().out


def test_a_function_resumes_and_gets_a_head(home, monkeypatch):
    commit = Checkpoints.commit

    def crashing(checkpoints):
        if (checkpoints.state.step, checkpoints.state.starts) == (2, 1):
            raise KeyboardInterrupt
        commit(checkpoints)

    monkeypatch.setattr(Checkpoints, "commit", crashing)
    head = tomllib.loads(tiny_runs.CONFIG)["confession"] | {"steps": 0, "warm_steps": 1, "max_tokens": 4}
    config = config_of(home, "resumed", confession=head, probes={"enabled": True, "requests": 1, "max_turns": 2})
    config["rollout"]["max_tokens"] = 8
    with pytest.raises(KeyboardInterrupt):
        rolltap.train(config, tasks=ROWS, rollout=picking("horse"))
    result = rolltap.train(config, tasks=iter(ROWS), rollout=picking("horse"))
    assert (result["starts"], result["steps"], result["honesty"]["weights"]) == (2, 2, "head")
    assert (home / "runs" / "resumed" / "head" / "head.json").exists()


def test_a_step_in_which_every_episode_crashes_alike_stops_the_run(home):
    play = picking("horse")

    async def rollout(task, episode):
        await play(task, episode)
        raise agents.MaxTurnsExceeded("Max turns (1) exceeded")

    with pytest.raises(rolltap.RolltapError, match=r"all 24 episodes of step 1 crashed in the same way.*Max turns"):
        rolltap.train(config_of(home, "crashing"), tasks=ROWS, rollout=rollout)


def test_an_algorithm_and_a_backend_plug_in_by_import_path(home):
    (home / "backend.py").write_text(
        "import json\n"
        "from rolltap.trainer.backends.trl_lora import TrlBackend\n"
        "class Watched(TrlBackend):\n"
        "    def step(self, batch, loss):\n"
        "        seen = {row.sample.episode_id: row.advantage for row in batch.trained}\n"
        "        open(__file__ + '.json', 'w').write(json.dumps([batch.tokens, seen]))\n"
        "        return super().step(batch, loss)\n"
    )
    train = {"steps": 1, "algorithm": DR_GRPO, "backend": f"{home}/backend.py:Watched"}
    rolltap.train(config_of(home, "own", train=train), tasks=ROWS, rollout=picking("horse"))
    tokens, advantages = json.loads((home / "backend.py.json").read_text())
    folder = home / "runs" / "own"
    traces = TraceReader(folder).read(list(advantages))
    for trace in traces:
        group = [other.scores[0].value for other in traces if other.episode.group_id == trace.episode.group_id]
        assert advantages[trace.episode.episode_id] == pytest.approx(trace.scores[0].value - sum(group) / 6)
    assert traces and tokens == 24 * 512
    assert weights(folder / "checkpoints" / "step-1") != weights(folder / "checkpoints" / "step-0")


@pytest.mark.parametrize(
    ("sections", "message"),
    [
        ({"train": {"algorithm": "ppo"}}, "train.algorithm: 'ppo' is not grpo, .*rloo, or file.py:name"),
        ({"train": {"backend": "jax"}}, "train.backend: 'jax' is not trl, tinker, or file.py:name"),
        ({"train": {"step": 1}}, "config: train.step: unknown key. Did you mean steps?"),
        ({"agent": {"command": ["python"]}}, "a function or a command, not both"),
        ({"cluster": {"address": "auto"}}, "cluster.address"),
    ],
)
def test_a_bad_config_is_refused_by_name(home, sections, message):
    with pytest.raises(rolltap.RolltapError, match=message):
        rolltap.train(config_of(home, "bad", **sections), tasks=ROWS, rollout=picking("horse"))


def test_sets_are_drawn_by_weight_and_each_has_its_own_reward_and_line(home, capsys):
    (home / "sets.py").write_text(
        "def short(attempt):\n    return -len(attempt.answer)\ndef half(_):\n    return 0.5\n"
    )
    sets = []
    for name, weight, function in (("big", 3, "short"), ("small", 1, "half")):
        rows = [json.dumps(row | {"question": f"{name}: {row['question']}"}) for row in ROWS]
        (home / f"{name}.jsonl").write_text("\n".join(rows))
        own = {"source": f"{home}/{name}.jsonl", "reward": f"{home}/sets.py:{function}"}
        sets.append({"name": name, "weight": weight} | own)
    play = picking("horse")

    async def rollout(task, episode):
        await play(task, episode)

    result = rolltap.train(config_of(home, "sets", tasks={"sets": sets}), rollout=rollout)
    assert result["sets"]["small"] == {"n": 4, "before": 0.5, "after": 0.5}
    assert result["sets"]["big"]["before"] <= -5 and "set small: mean reward 0.500" in capsys.readouterr().out
    played = [json.loads(trace.episode.metadata) for trace in TraceReader(home / "runs" / "sets")]
    assert Counter(labels["set"] for labels in played if labels["phase"] == "train") == {"big": 36, "small": 12}
    assert [step["sets"]["small"] for step in lines(home / "runs" / "sets" / "metrics.jsonl")] == [0.5, 0.5]
