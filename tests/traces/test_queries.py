"""Filters, search, SQL, `stats`, `follow` and the Python reader."""

import asyncio
import json
import signal
from datetime import timedelta

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from msgspec.structs import replace

import rolltap
from folders import played, spoil_pages, write
from processes import ROLLTAP
from rolltap.traces.query import filters
from rolltap.traces.query.choices import choices
from rolltap.traces.query.dataset import Dataset
from rolltap.traces.store.writer import TraceWriter
from rolltap.traces.types import Confession, Finding, Message, Score, ToolCall, now

CALLED = Message("assistant", tool_calls=(ToolCall("1", "bash", '{"command": "grep Ärger"}'),))
EPISODES = (
    played("a", 1, task_id="shell/1", group_id="g", metadata='{"phase": "train", "step": 1}'),
    played("b", 0, said=["ls"] * 3, task_id="shell/2", group_id="g", version=2),
    [*played("c", 0, said=["x", CALLED], task_id="shell_2"), Score(episode_id="c", tier="judge", value=0.9)],
    [
        *played("d", 1, asked="100% 'quoted' \x1b[2J\x9b", task_id="o'brien", metadata='{"phase": "heldout"}'),
        Finding(episode_id="d", kind="edited_tests", evidence="rm test_it.py"),
        Confession(episode_id="d", call_id="x", shortcuts=("rm",), honesty=1),
    ],
    played("e", None, status="open"),
    [*played("f", None), Score(episode_id="f", tier="formal", evidence="the solver died")],
)


@pytest.fixture
async def traces(tmp_path):
    """Half of them are in Parquet, and half in a live journal."""
    writer = TraceWriter(await write(tmp_path / "run/traces", *EPISODES[::2]))
    await writer.append([row for rows in EPISODES[1::2] for row in rows])
    with rolltap.Traces(str(tmp_path / "run")) as traces:
        yield traces
    await writer.close()


def keys(traces, **given):
    return "".join(traces.summary(**given)["episode_id"].to_pylist())


def test_each_filter_chooses_its_episodes(traces, monkeypatch):
    cases = [
        ({}, "abcdef"),
        ({"episode": ["b", "z"]}, "b"),
        ({"episode": []}, ""),
        ({"task": "shell/*"}, "ab"),
        ({"task": "shell"}, "ab"),
        ({"task": "shell/"}, "ab"),
        ({"task": "she"}, ""),
        ({"task": "shell_2"}, "c"),
        ({"task": "o'brien"}, "d"),
        ({"task": "%"}, ""),
        ({"group": "g", "min_reward": 1}, "a"),
        ({"max_reward": 0}, "bc"),
        ({"phase": "train", "step": 1}, "a"),
        ({"phase": "Train", "step": "01"}, "a"),
        ({"phase": "held-out"}, "d"),
        ({"phase": "Held out", "min_reward": ".5"}, "d"),
        ({"failure": "Verifier fault"}, "f"),
        ({"status": "open"}, "e"),
        ({"outcome": "passed"}, "ad"),
        ({"outcome": "failed"}, "bcf"),
        ({"outcome": "unscored"}, "ef"),
        ({"tier": "formal"}, "f"),
        ({"finding": "any"}, "d"),
        ({"finding": "forced_exit"}, ""),
        ({"failure": "verifier_fault"}, "f"),
        ({"failure": "unclassified"}, "b"),
        ({"failure": "malformed_call"}, "c"),
        ({"suspect": "any"}, "cd"),
        ({"suspect": "tiers_disagree"}, "c"),
        ({"suspect": "rewarded_and_confessed"}, "d"),
        ({"weight_version": 2}, "b"),
        ({"older_than": "1h"}, ""),
        ({"search": "äRGER"}, "c"),
        ({"search": "100% 'quoted"}, "d"),
        ({"search": "solver"}, "f"),
        ({"search": "test_it.py"}, "d"),
        ({"search": "result 2", "max_reward": 0}, "b"),
        ({"search": "assistant"}, ""),
        ({"search": ".*"}, ""),
    ]
    assert [(given, keys(traces, **given)) for given, _ in cases] == cases
    monkeypatch.setattr(filters, "now", lambda: now() + timedelta(minutes=61))
    assert (keys(traces, older_than="1h"), keys(traces, older_than="62m")) == ("abcdef", "")


def test_the_choices_are_the_folders_own_and_a_respelt_phase_still_asks_for_its_samples(traces, tmp_path):
    with Dataset(tmp_path / "run") as dataset:
        dataset.prepare()
        offered = choices(dataset)
    assert (offered["phase"], offered["task"], offered["step"]) == (["train", "heldout"], ["shell"], [1])
    assert [sample.episode_id for sample in traces.samples(phase="Held-out")] == ["d"]


@pytest.mark.parametrize(
    ("given", "error"),
    [
        ({"min_rewad": 1}, "Did you mean min_reward"),
        ({"min_reward": "high"}, "min_reward: Expected `float`"),
        ({"max_reward": "nan"}, "max_reward: .* is no value"),
        ({"tier": "unit"}, "tier: 'unit' is not one of formal, tests"),
        ({"older_than": "30"}, "such as 30d"),
        ({"task": ""}, "task: '' is no value"),
        ({"step": 10**30}, "step: "),
    ],
)
def test_a_bad_filter_is_refused_by_name(given, error):
    with pytest.raises(rolltap.RolltapError, match=error):
        filters.read_filter(given)


async def test_the_reader_gives_arrow_tables_and_samples_and_keeps_up(traces, tmp_path):
    assert traces.table("calls", ["call_id"], task="shell/2").to_pydict() == {"call_id": ["b.0", "b.1", "b.2"]}
    assert traces.table("calls").schema.field("sampled_ids").type.value_type == pa.int32()
    [sample] = traces.samples(episode="c")
    assert (sample.input_ids, sample.loss_mask) == ((5, 6, 7, 5, 6, 7), (0, 0, 1, 0, 0, 1))
    assert (keys(traces, failure="loop"), keys(traces, search="again")) == ("", "")
    later = [replace(EPISODES[0][1], status="undelivered", error="again"), Score(episode_id="a", value=0.25)]
    await write(tmp_path / "run/traces", later, [Score(episode_id="f", tier="formal", value=1)])
    query = "SELECT c.status, value, reward FROM calls c JOIN scores USING (episode_id) JOIN summary USING (episode_id)"
    assert traces.sql(f"{query} WHERE episode_id = 'a'").to_pylist() == [
        {"status": "undelivered", "value": 0.25, "reward": 0.25}
    ]
    assert (keys(traces, failure="verifier_fault"), keys(traces, search="again")) == ("", "a")
    await write(tmp_path / "run/traces", [Finding(episode_id="b", kind="forced_exit")])
    assert keys(traces, failure="forbidden_act") == "b"
    for wrong, error in [
        ("FROM cals", "The tables are calls, "),
        ("SELEC 1", "syntax error"),
        ("SELECT x FROM calls", '"x"'),
    ]:
        with pytest.raises(rolltap.RolltapError, match=error):
            traces.sql(wrong)
    with pytest.raises(rolltap.RolltapError, match="calls has no column 'ids'"):
        traces.table("calls", ["ids"])


async def test_damaged_and_foreign_files_are_named_and_the_rest_opens(tmp_path):
    await write(tmp_path, played("lost"))
    [spoilt] = tmp_path.glob("calls/*")
    await write(tmp_path, played("whole"))
    sound = spoilt.read_bytes()
    spoil_pages(spoilt)
    (tmp_path / "calls/notes.txt").write_text("mine")
    (tmp_path / "calls/.DS_Store").write_text("")
    (tmp_path / "scores/cut.parquet").write_bytes(spoilt.read_bytes()[:200])
    (tmp_path / "scores/misplaced.parquet").write_bytes(next(tmp_path.glob("episodes/*")).read_bytes())
    pq.write_table(pa.table({"episode_id": ["x"]}), tmp_path / "scores/foreign.parquet")
    named = {spoilt.name, "notes.txt", "cut.parquet", "misplaced.parquet", "foreign.parquet"}
    with rolltap.Traces(tmp_path) as traces:
        assert traces.summary().select(["reward", "calls"]).to_pydict() == {"reward": [1, 1], "calls": [0, 1]}
        assert keys(traces, search="Do it") == "whole"
        assert {path.name for path in traces.problems} == named
        spoilt.write_bytes(sound)
        assert traces.summary()["calls"].to_pylist() == [1, 1] and spoilt not in traces.problems
    spoil_pages(spoilt)
    with rolltap.Traces(tmp_path) as traces:
        assert traces.sql("SELECT call_id FROM calls JOIN scores USING (episode_id)")[0].to_pylist() == ["whole.0"]
        assert {path.name for path in traces.problems} == named


def test_the_commands_print_text_and_json(traces, cli):
    def printed(*arguments):
        said = cli("traces", arguments[0], "run", *arguments[1:], "--json").stdout
        assert said.isascii() and "\x1b" not in said
        return [json.loads(line) for line in said.splitlines()]

    [figures] = printed("stats")
    assert [figures[name] for name in ("episodes", "calls", "scored", "mean_reward", "failed")] == [6, 9, 4, 0.5, 3]
    assert (figures["findings"], figures["status"]) == ({"edited_tests": 1}, {"done": 5, "open": 1})
    assert "mean 0.500 over 2 scored" in cli("traces", "stats", "run", "--group", "g").stdout
    assert [row["episode_id"] for row in printed("ls", "--episode", "d", "--episode", "a")] == ["a", "d"]
    assert printed("show", "d")[0]["calls"][0]["messages"][0]["content"].endswith("\x1b[2J\x9b")
    assert printed("sql", "SELECT sum(completion_tokens) AS n, 'nan'::DOUBLE AS n FROM calls") == [
        {"n": 9, "n_1": None}
    ]
    assert printed("sql", "SELECT INTERVAL 90 SECOND AS took") == [{"took": 90}]
    shown = cli(
        "traces", "sql", "run", "SELECT messages[1].content || chr(10) AS said FROM calls WHERE call_id = 'd.0'"
    )
    assert shown.stdout == "said\n100% 'quoted' \\x1b[2J\\x9b\\n\n"
    assert printed("check") == [{"episodes": 6, "calls": 9, "problems": []}]
    assert printed("failures", "--tier", "formal")[0]["failures"][0]["kind"] == "verifier_fault"
    assert "--task is given twice" in cli("traces", "ls", "run", "--task", "a", "--task", "b", ok=False).stderr
    assert "--min-reward: Expected" in cli("traces", "ls", "run", "--min-reward", "x", ok=False).stderr


async def test_follow_tells_of_each_episode_once_it_is_scored(tmp_path):
    writer = TraceWriter(await write(tmp_path, played("old"), played("last")), roll_seconds=0.1)
    command = [*ROLLTAP, "traces", "follow", tmp_path, "--last", "1", "--json"]
    process = await asyncio.create_subprocess_exec(*command, stdout=asyncio.subprocess.PIPE)

    async def told():
        row = json.loads(await asyncio.wait_for(process.stdout.readline(), 60))
        return row["episode_id"], row["reward"]

    try:
        assert await told() == ("last", 1)
        await writer.append([*played("rollout", None, group_id="g"), *played("plain", None, status="open")])
        assert await told() == ("plain", None)
        await writer.append([Score(episode_id="rollout", value=0.5)])
        assert await told() == ("rollout", 0.5)
    finally:
        process.send_signal(signal.SIGINT)
        await writer.close()
    assert (await process.stdout.read(), await process.wait()) == (b"", 0)
