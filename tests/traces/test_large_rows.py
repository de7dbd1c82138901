"""Whatever the writer accepts, every reader opens: rows of any size and content, in a journal or in Parquet."""

import json
import random
import zlib

import aiohttp
import pyarrow.parquet as pq
import pytest
from msgspec.structs import replace
from typer.testing import CliRunner

from folders import played, spoil_pages, viewing_all, write
from rolltap import RolltapError, Traces
from rolltap.cli import app
from rolltap.gateway.http.limits import MAX_BODY_BYTES
from rolltap.traces.store.check import check
from rolltap.traces.store.compact import Compactor
from rolltap.traces.store.journal import HEADER, encode_commit
from rolltap.traces.store.journal_to_parquet import roll_journals
from rolltap.traces.store.mirror import Mirror
from rolltap.traces.store.reader import TraceReader
from rolltap.traces.store.writer import FOLDERS
from rolltap.traces.types import Call, Change, Confession, Episode, Finding, Image, Message, Score, StoredAttempt

FILLINGS = ("word ", " ", "\0", "\n\t", '"\\', "🦩é", "\\ud800", "\u2028\uffff")
EXPORTS = {"samples": "parquet", "sft": "jsonl", "atif": "jsonl", "otel": "jsonl", "csv": "csv"}


def command(*arguments):
    result = CliRunner().invoke(app, ["traces", *map(str, arguments)], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def leave_journal(folder, commits, name="left"):
    """As a gateway that was killed leaves it."""
    for table in FOLDERS:
        (folder / table).mkdir(parents=True, exist_ok=True)
    (folder / "journal" / f"{name}.journal").write_bytes(HEADER + b"".join(commits))


def random_row(draw, key):
    filling = draw.choice(FILLINGS)
    size = draw.choice([10, 200_000, draw.randrange(990_000, 1_060_000), 2_500_000])
    text = filling * (size // len(filling.encode())) + f" needle-{key}"
    message = Message("user", "look", images=(Image(f"data:,{text}"),))
    return draw.choice(
        [
            Call(call_id=key, episode_id=key, new_chain="first", messages=(Message("user", text),), prompt_ids=(1, 2)),
            Call(call_id=key, episode_id=key, new_chain="first", messages=(message,), error=f"needle-{key}"),
            Episode(episode_id=key, metadata=json.dumps({"note": text})),
            Score(episode_id=key, value=0.5, evidence=text),
            Finding(episode_id=key, kind="forced_exit", evidence=text),
            StoredAttempt(episode_id=key, changes=(Change("blank", "file", text),)),
            Confession(episode_id=key, text=text),
        ]
    )


@pytest.mark.parametrize("seed", range(3))
def test_rows_of_any_size_and_content_come_back(tmp_path, seed):
    draw = random.Random(seed)
    rows = [random_row(draw, f"e{number}") for number in range(10)]
    keys = [row.episode_id for row in rows]
    leave_journal(tmp_path, [encode_commit([row]) for row in rows[:5]], "first")
    leave_journal(tmp_path, [encode_commit([row]) for row in rows[5:]], "second")

    for next_stage in (lambda: roll_journals(tmp_path), Compactor(tmp_path).compact, lambda: None):
        traces = TraceReader(tmp_path).read(keys)
        read = [(*t.calls, *t.scores, *t.findings, *t.confessions, t.attempt or t.episode)[0] for t in traces]
        assert [ours == theirs for ours, theirs in zip(read, rows, strict=True)] == [True] * 10
        with Traces(tmp_path) as opened:
            sought = draw.choice(keys)
            for table in {row.__struct_config__.tag for row in rows}:
                assert len(opened.table(table)) == sum(row.__struct_config__.tag == table for row in rows)
            listed = {
                row.episode_id for row in rows if not isinstance(row, StoredAttempt)
            }  # a summary counts no attempts
            assert set(opened.summary()["episode_id"].to_pylist()) == listed
            assert set(opened.summary(search=f"needle-{sought}")["episode_id"].to_pylist()) == listed & {sought}
            assert not opened.problems
        next_stage()
    assert not list(tmp_path.glob("journal/*"))


@pytest.mark.parametrize("rolled", [False, True])
async def test_every_command_reads_a_row_as_large_as_a_body_may_be(tmp_path, rolled):
    folder, text = tmp_path / "traces", "word " * (MAX_BODY_BYTES // 5) + "needle"
    episodes = [played(f"small{number}") for number in range(10)] + [played("large", asked=text)]
    leave_journal(folder, map(encode_commit, episodes))
    if rolled:
        command("compact", folder)
        mirror = Mirror(folder, str(tmp_path / "copy"), "run")
        mirror.copy()
        [folder] = (tmp_path / "copy").iterdir()

    assert json.loads(command("stats", folder, "--json"))["episodes"] == 11
    assert len(command("ls", folder).splitlines()) == 1 + 11
    assert json.loads(command("ls", folder, "--search", "NEEDLE", "--json"))["episode_id"] == "large"
    assert len(json.loads(command("show", folder, "large", "--json"))["calls"][0]["messages"][0]["content"]) == len(
        text
    )
    query = "SELECT max(length(messages[1].content)) AS longest FROM calls"
    assert json.loads(command("sql", folder, query, "--json")) == {"longest": len(text)}
    assert command("check", folder) == "11 episodes, 11 calls, 0 problems\n"
    for form, ending in EXPORTS.items():
        result = command("export", folder, "--format", form, "--out", tmp_path / f"out.{ending}", "--json")
        assert json.loads(result)["rows"] >= 11
    async with viewing_all(folder) as url, aiohttp.ClientSession() as http:
        [run] = (await (await http.get(f"{url.rstrip('/')}/api/runs")).json())["runs"]
        listed = await (await http.get(f"{url.rstrip('/')}/api/episodes", params={"run": run["name"]})).json()
        assert listed["problems"] == [] and "large" in json.dumps(listed)


def test_a_row_that_no_column_holds_is_named_and_spares_the_rest(tmp_path):
    """The writer refuses such a row, but a journal of an earlier release may hold one."""
    payload = encode_commit([replace(played("odd")[1], weight_version=777)])[9:-1]
    payload = payload.replace(b'"weight_version":777', b'"weight_version":%d' % (1 << 70))
    odd = b"%08x %s\n" % (zlib.crc32(payload), payload)
    leave_journal(tmp_path, [encode_commit(played("before")), odd, encode_commit(played("later"))])
    for said in ("a row of episode odd", "left.damaged"):
        with Traces(tmp_path) as opened:
            assert [sample.episode_id for sample in opened.samples()] == ["before", "later"]
        [problem] = check(TraceReader(tmp_path)).problems
        assert said in problem
        roll_journals(tmp_path)


@pytest.mark.parametrize("form", EXPORTS)
async def test_an_export_that_could_not_read_everything_fails(tmp_path, form):
    folder = await write(tmp_path / "traces", played("lost"))
    [damaged] = folder.glob("calls/*.parquet")
    await write(folder, played("kept"))
    arguments = "export", folder, "--format", form, "--out", tmp_path / f"out.{EXPORTS[form]}"
    pq.write_table(pq.read_table(damaged).replace_schema_metadata(), folder / "calls" / "foreign.parquet")
    command(*arguments)  # a file that is not ours hides no row
    spoil_pages(damaged)
    with pytest.raises(RolltapError, match="is incomplete"):
        command(*arguments)
