"""The user's own function as the agent, through `rolltap.evaluate` and a scripted engine."""

import asyncio
import json
import re
import threading

import openai
import pytest
from pydantic import BaseModel

import rolltap
import scripted
from rolltap.harness.agents.function import FunctionEnding
from rolltap.harness.agents.reply_errors import caused_by_reply
from rolltap.harness.blame import why_not_the_policys
from rolltap.harness.gateway_client import Ended
from rolltap.traces.rewards import reward
from rolltap.traces.store.reader import TraceReader
from rolltap.traces.types import Message, ToolCall, Turn

REPLY = "A reply of several tokens, to stream."


@pytest.fixture
def evaluate(tmp_path):
    """Gives the report, and the traces by task id. Every row is held out."""

    def run(rollout, rows, settings=(), **options):
        config = {
            "runs": tmp_path / "runs",
            "model": {"name": scripted.MODEL},
            "engine": {"kind": f"{scripted.__file__}:open_engine"},
            **dict(settings),
        }
        tasks = (row | {"split": "heldout"} for row in rows)
        report = rolltap.evaluate(config, tasks=tasks, rollout=rollout, **options)
        return report, {trace.episode.task_id: trace for trace in TraceReader(tmp_path / "runs" / "run-eval")}

    return run


def ask(episode):
    with openai.OpenAI(base_url=episode.base_url, api_key=episode.api_key) as client:
        return client.chat.completions.create(model="any", messages=[scripted.user("Hi.")]).choices[0].message.content


def test_it_may_return_a_reward_metrics_or_an_answer(evaluate):
    def rollout(task, episode):
        ask(episode)
        return task.pop("returns")

    checked = {"instruction": "Six times seven?", "expected_answer": "42"}
    returned = {
        "number": 0.25,
        "boolean": True,
        "dict": {"reward": 0.5, "tools": 3, "evidence": "three lookups", "mood": "fine", "unknown": None},
        "right": "42",
        "wrong": "41",
        "both": {"reward": 0, "answer": "42"},
        "answer and metric": {"answer": 42, "turns": 7},
        "nothing": None,
        "no reward": {"score": 1},
        "nan": float("nan"),
    }
    rows = [checked | {"task_id": name, "returns": value} for name, value in returned.items()]
    report, traces = evaluate(rollout, [*rows, {"task_id": "unchecked", "returns": "42"}], samples=2)

    rewards = {"number": 0.25, "boolean": 1, "dict": 0.5, "right": 1, "wrong": 0, "both": 0.5, "nothing": 0}
    rewards["answer and metric"] = 1
    assert report["eval"]["metrics"]["turns"] == 7
    assert {name: reward(trace) for name, trace in traces.items()} == dict.fromkeys(traces) | rewards
    [score] = traces["dict"].scores
    assert (score.evidence, score.isolation) == ("three lookups\nmood: fine", "unconfined")
    assert (report["eval"]["metrics"]["tools"], report["eval"]["unscored"], report["sandbox"]) == (3, 6, "unconfined")
    assert "no 'reward', only ['score']" in traces["no reward"].episode.detail
    assert "the task has no verifier" in traces["unchecked"].scores[0].evidence


def test_an_exception_is_shown_once_and_is_the_policys_only_if_its_reply_caused_it(evaluate, capfd):
    async def rollout(task, episode):
        said = await asyncio.to_thread(ask, episode)
        if task["fault"] == "parse":
            return json.loads(said)
        if task["fault"] == "hang":
            await asyncio.Event().wait()
        if task["fault"] == "exit":
            raise SystemExit(3)
        return task["no such column"]

    rows = [{"task_id": f"{fault}{n}", "fault": fault} for fault in ("parse", "bug", "hang", "exit") for n in (1, 2)]
    rows += [{"task_id": f"parse{n}", "fault": "parse"} for n in range(3, 7)]  # so that half are scored
    _, traces = evaluate(rollout, rows, {"agent": {"seconds": 8}})
    outcomes = {(name[:-1], trace.episode.status, reward(trace)) for name, trace in traces.items()}
    assert outcomes == {
        ("parse", "crashed", 0),
        ("bug", "error", None),
        ("hang", "error", None),
        ("exit", "error", None),
    }
    shown = capfd.readouterr().err
    assert shown.count('return task["no such column"]') == shown.count("return json.loads(said)") == 1
    assert "plugins.py" not in shown


def test_a_timeout_is_the_policys_if_its_calls_took_the_time():
    ending = FunctionEnding("", "timeout", "too slow", seconds=10)
    assert why_not_the_policys(ending, Ended("timeout", None, 9, None, policy_seconds=8)) is None
    assert "only 2 s" in why_not_the_policys(ending, Ended("timeout", None, 1, None, policy_seconds=2))


def test_one_async_client_serves_several_runs_and_a_row_may_hold_what_cannot_be_copied(evaluate):
    client, gate = openai.AsyncOpenAI(api_key="none"), asyncio.Semaphore(1)

    async def rollout(task, episode):
        async with gate:
            own = client.with_options(base_url=episode.base_url, api_key=episode.api_key)
            await own.chat.completions.create(model="any", messages=[scripted.user("Hi.")])
        return not task["lock"].locked()

    for _ in range(2):
        report, _ = evaluate(rollout, [{"n": n, "lock": threading.Lock()} for n in range(4)])
        assert (report["eval"]["n"], report["eval"]["reward"]) == (4, 1)


def test_a_batch_that_fails_whole_stops_the_run_and_says_why(evaluate):
    with pytest.raises(rolltap.RolltapError, match=r"2 of 2 episodes are unscored.*ZeroDivisionError"):
        evaluate(lambda task, episode: 1 / 0, [{"n": 1}, {"n": 2}])
    with pytest.raises(rolltap.RolltapError, match=r"rollout: expected a function of \(task, episode\)"):
        evaluate(lambda task: 1, [{"n": 1}])


async def test_it_works_where_a_loop_is_running_and_hooks_surround_each_episode(evaluate):
    events = []

    def setup(task, episode):
        events.append((task["n"], "setup", episode.episode_id))
        assert task["n"] != 2, "no database"

    def rollout(task, episode):
        events.append((task["n"], "rollout", episode.episode_id))
        return ask(episode) == REPLY

    async def teardown(task, episode):
        events.append((task["n"], "teardown", episode.episode_id))
        raise OSError("already gone")

    _, traces = evaluate(rollout, [{"task_id": n, "n": n} for n in (1, 2)], setup=setup, teardown=teardown)
    for n, names in ((1, ["setup", "rollout", "teardown"]), (2, ["setup", "teardown"])):
        assert [e[1:] for e in events if e[0] == n] == [(name, traces[str(n)].episode.episode_id) for name in names]
    assert (reward(traces["1"]), reward(traces["2"])) == (1, None)
    assert "agent.setup raised AssertionError: no database" in traces["2"].episode.detail


def test_a_config_names_a_function_and_weighted_rewards_with_metrics(tmp_path, cli):
    (tmp_path / "own.py").write_text(
        "import openai\n"
        "def rollout(task, episode):\n"
        "    client = openai.OpenAI(base_url=episode.base_url, api_key=episode.api_key)\n"
        "    return client.responses.create(model='any', input=task['question']).output_text\n"
        "def polite(attempt):\n"
        "    return {'reward': 1, 'words': len(attempt.answer.split()), 'evidence': 'no rude word'}\n"
        "async def brief(attempt):\n"
        "    return 0\n"
    )
    (tmp_path / "tasks.jsonl").write_text('{"question": "Hi?", "split": "heldout"}\n')
    (tmp_path / "own.toml").write_text(
        f'model.name = "{scripted.MODEL}"\nengine.kind = "{scripted.__file__}:open_engine"\n'
        'agent.function = "own.py:rollout"\ntasks.source = "tasks.jsonl"\n'
        'tasks.rewards = [{function = "own.py:polite", weight = 3}, {function = "own.py:brief"}]\n'
    )
    said = cli("eval", "own.toml").stdout
    assert "mean reward 0.750" in said and "words: 7.000" in said and "brief: 0.000" in said
    with rolltap.Traces(tmp_path / "runs" / "own-eval") as traces:
        assert traces.summary()["reward"].to_pylist() == [0.75]
    shown = cli("traces", "show", tmp_path / "runs" / "own-eval").stdout
    assert "weight: 3\n    words: 7\n    no rude word" in shown


NO_CALL = openai.types.chat.ChatCompletionMessage(role="assistant", content="no idea")


class Order(BaseModel):
    count: int


class ModelBehaviorError(Exception):
    pass


def wrapped(error):
    raise RuntimeError("the graph failed") from error


@pytest.mark.parametrize(
    ("said", "fails", "is_policys"),
    [
        ("about ten", lambda: int("about ten"), True),
        ("ten\n" * 99, lambda: int("ten\n" * 99), True),
        ("about ten", lambda: float("ten"), True),
        ("about ten", lambda: int("a setting"), False),
        ("", lambda: json.loads(""), True),
        ("{broken", lambda: json.loads("{broken"), True),
        ("{broken", lambda: json.loads(""), False),
        ("{broken", lambda: json.loads("<html>502</html>"), False),
        ('{"count":"many"}', lambda: Order.model_validate_json('{"count":"many"}'), True),
        ('{"other": 1}', lambda: Order(**json.loads('{"other": 1}')), True),
        ("fine", lambda: Order(count="from the service"), False),
        ("fine", lambda: {}["fly"], True),
        ("the answer", lambda: {}["answer"], False),
        ("A long reply", lambda: int("lo"), False),
        ("no idea", lambda reply="no idea": re.search(r"\d+", reply).group(), True),
        ("no idea", lambda reply="no idea": reply.split("####")[1], True),
        ("no idea", lambda reply="no idea": int(re.sub(r"\D", "", reply)), True),
        ('{"a":1}', lambda reply='{"a":1}': json.loads(reply)["answer"], True),
        ("no idea", lambda message=NO_CALL: message.tool_calls[0], True),
        ("no idea", lambda reply="no idea", task=(): task[0] == reply, False),
        ("no idea", lambda reply="no idea": reply.lowercase(), False),
        ("fine", lambda: wrapped(ModelBehaviorError()), True),
        ("fine", lambda: wrapped(ConnectionError()), False),
    ],
)
def test_only_evidence_in_the_exception_blames_the_reply(said, fails, is_policys):
    calls = (ToolCall("1", "fly", "{}"),) if said == "fine" else ()
    with pytest.raises(Exception) as raised:
        fails()
    turns = [Turn("call", (), Message("assistant", said, tool_calls=calls))]
    assert caused_by_reply(raised.value, turns, overflowed=False) == is_policys
    assert not caused_by_reply(raised.value, [], overflowed=False)
