"""Deleting episodes: whole, for good, and beside a live gateway."""

import asyncio
import functools
import io
import json
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import openai
import pyarrow.parquet as pq
import pytest
import typer

import rolltap
from folders import command, played, spoil_pages, write
from rolltap.traces.query.dataset import Dataset
from rolltap.traces.query.filters import Filter
from rolltap.traces.query.prune import choose
from rolltap.traces.store import delete
from rolltap.traces.store.check import check
from rolltap.traces.store.compact import Compactor
from rolltap.traces.store.delete import delete_episodes, finish_deleting
from rolltap.traces.store.reader import TraceReader
from rolltap.traces.store.writer import TraceWriter
from rolltap.traces.types import Confession, Finding, Score, StoredAttempt
from scripted import assistant, running, until, user


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr(delete, "GRACE_SECONDS", 0.1)
    monkeypatch.setattr("rolltap.gateway.episodes.cache.TraceWriter", functools.partial(TraceWriter, roll_seconds=0.05))


@pytest.fixture
async def folder(tmp_path):
    after = [
        Finding(episode_id="bad", kind="forced_exit"),
        StoredAttempt(episode_id="bad"),
        Confession(episode_id="bad"),
    ]
    await write(tmp_path / "t", played("good"), played("bad", 0, said=["a", "b"], task_id="x")[:2])
    return await write(tmp_path / "t", played("bad", 0, said=["a", "b"], task_id="x")[2:], after, played("fine"))


def stored(folder):
    """As a reader with none of our code sees it."""
    return {key for path in folder.glob("*/*.parquet") for key in pq.read_table(path)["episode_id"].to_pylist()}


def test_prune_asks_first_and_then_leaves_no_row_in_any_table(folder, cli):
    kept = TraceReader(folder).read(["good", "fine"])
    assert "needs a filter" in cli("traces", "prune", "t", "--yes", ok=False).stderr
    assert (
        "no episode 'ba'" in cli("traces", "prune", "t", "--episode", "bad", "--episode", "ba", "-y", ok=False).stderr
    )
    assert (
        "would delete 1 episode, with 2 calls, for good. Add --yes"
        in cli("traces", "prune", "t", "--task", "x", ok=False).stderr
    )
    assert cli("traces", "prune", "t", "--task", "x", "--dry-run", "-y").stdout.startswith("would delete 1 ")
    assert stored(folder) == {"good", "bad", "fine"}
    with rolltap.Traces(folder) as open_meanwhile:
        assert len(open_meanwhile.summary()) == 3
        assert json.loads(cli("traces", "prune", "t", "--max-reward", 0, "--yes", "--json").stdout)["episode_ids"] == [
            "bad"
        ]
        assert len(open_meanwhile.summary()) == 2
    assert (stored(folder), list(TraceReader(folder))) == ({"good", "fine"}, kept)
    assert not [*folder.glob("journal/*"), *folder.glob("findings/*")]


async def test_prune_shows_what_will_go_and_deletes_no_more_than_was_shown_and_still_matches(folder, monkeypatch):
    await write(folder, *(played(f"extra{number:02}", task_id="many") for number in range(25)))
    listed = command("prune", folder, "--task", "many", "--dry-run").stdout
    assert all(f"extra{number:02}" in listed for number in range(25))

    async def write_meanwhile():
        await write(folder, [Score(episode_id="extra00", value=0)], played("unseen", task_id="many"))

    def confirm(*_, **__):
        shown.append(terminal.stderr.getvalue())
        with ThreadPoolExecutor() as pool:
            pool.submit(asyncio.run, write_meanwhile()).result()

    shown = []
    monkeypatch.setattr(typer, "confirm", confirm)
    terminal = SimpleNamespace(stdin=SimpleNamespace(isatty=lambda: True), stderr=io.StringIO())
    monkeypatch.setattr("rolltap.commands.traces_admin.sys", terminal)
    command("prune", folder, "--task", "many", "--min-reward", 1)
    assert "extra00" in shown[0] and "and 5 more" in shown[0]
    assert stored(folder) == {"good", "bad", "fine", "extra00", "unseen"}


@pytest.mark.parametrize("files_done", range(0, 8, 2))
@pytest.mark.parametrize("inputs_gone", [False, True])
async def test_a_deletion_that_dies_midway_shows_no_part_and_the_next_gateway_ends_it(folder, files_done, inputs_gone):
    finish, plans = Compactor._finish, []

    def dying(self, table):
        if (
            not (last := self._plan_path(table).exists() and not plans.append(1) and len(plans) > files_done)
            or inputs_gone
        ):
            finish(self, table)
        if last:
            raise KeyboardInterrupt

    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Compactor, "_finish", dying)
        delete_episodes(folder, ["bad"])
    with rolltap.Traces(folder) as traces:
        assert TraceReader(folder).episode_ids() == traces.summary()["episode_id"].to_pylist() == ["good", "fine"]
        assert sorted(traces.sql("SELECT episode_id FROM calls")[0].to_pylist()) == ["fine", "good"]
    await TraceWriter(folder).close()
    assert stored(folder) == {"good", "fine"} and not [*folder.glob("journal/*")]
    assert sum(pq.read_metadata(path).num_rows for path in folder.glob("calls/*")) == 2


@pytest.mark.parametrize("spoil", [spoil_pages, lambda path: path.write_bytes(b"PAR1")])
def test_a_damaged_file_stops_a_filter_and_keeps_a_named_episode_hidden_until_it_is_mended(folder, cli, spoil):
    spoilt = max(folder.glob("scores/*"))
    sound = spoilt.read_bytes()
    spoil(spoilt)
    (folder / "calls/notes.txt").touch()
    assert "could choose wrongly" in cli("traces", "prune", "t", "--outcome", "unscored", "-y", ok=False).stderr
    [(path, problem)] = delete_episodes(folder, ["bad"]).items()
    assert path == spoilt and "may still hold" in problem
    spoilt.write_bytes(sound)
    assert TraceReader(folder).episode_ids() == ["good", "fine"]
    assert not finish_deleting(folder) and stored(folder) == {"good", "fine"} and not [*folder.glob("journal/*")]


async def test_beside_a_busy_gateway_no_other_call_is_lost_and_a_deleted_episode_starts_anew(codec_for, tmp_path):
    async def talk(rig, key, stop):
        messages = [user(key)]
        while not stop.is_set():
            await rig.ask(messages, key)
            messages += [assistant("ok"), user("on")]
            await asyncio.sleep(0.01)
        return len(messages) // 2

    async with running(codec_for("smollm2"), tmp_path) as rig:
        stop = asyncio.Event()
        talking = asyncio.gather(*(talk(rig, f"busy{n}", stop) for n in range(3)))
        await rig.ask([user("a secret")], "old")
        await until(lambda: [*tmp_path.glob("calls/*")])
        await rig.ask([user("a secret"), assistant("ok"), user("more")], "old")
        assert not await asyncio.to_thread(delete_episodes, tmp_path, ["old"])
        assert "old" not in TraceReader(tmp_path).episode_ids()
        assert (await rig.post("/episodes/old/scores", {"value": 1}))[0] == 404
        await rig.ask([user("a secret"), assistant("ok"), user("more"), assistant("ok"), user("again")], "old")
        stop.set()
        counts = await talking
    [call] = rig.trace("old").calls
    assert (call.new_chain, call.parent_id, len(call.messages)) == ("first", None, 5)
    assert [len(rig.trace(f"busy{n}").calls) for n in range(3)] == counts
    assert not check(TraceReader(tmp_path)).problems


@pytest.mark.parametrize("ending", ["whole", "engine fails", "client leaves"])
async def test_a_call_in_flight_leaves_no_row_without_its_parent(rig, ending):
    await rig.ask([user("a")])
    last = RuntimeError("down") if ending == "engine fails" else min(rig.gateway.codec.stop_ids)
    rig.engine.script = [[go_on := asyncio.Event(), *rig.ids("late"), last]]
    asking = asyncio.ensure_future(rig.ask([user("a"), assistant("ok"), user("b")]))
    await until(lambda: rig.engine.running)
    await asyncio.to_thread(delete_episodes, rig.folder, ["e1"])
    asking.cancel() if ending == "client leaves" else go_on.set()
    with pytest.raises((openai.APIStatusError, asyncio.CancelledError)) as raised:
        await asking
    await until(lambda: not len(rig.gateway.episodes))
    assert not TraceReader(rig.folder).episode_ids()
    assert ("e1 has been deleted" in str(raised.value)) == (ending == "whole")


async def test_a_gateway_learns_of_a_deletion_though_another_has_used_the_id_since(rig):
    async with running(rig.gateway.codec, rig.folder) as other:
        await rig.ask([user("a")])
        await asyncio.to_thread(delete_episodes, rig.folder, ["e1"])
        await other.ask([user("new")])
        await rig.ask([user("a"), assistant("ok"), user("b")])
    assert len(rig.trace().calls) == 2 and not check(TraceReader(rig.folder)).problems


async def test_rows_in_a_journal_that_does_not_roll_stay_hidden_and_its_episode_takes_no_call(rig, monkeypatch):
    monkeypatch.setattr(delete, "ROLL_SECONDS", 0)
    other = TraceWriter(rig.folder)
    await other.append(played("e1", status="open"))
    [(path, problem)] = (await asyncio.to_thread(delete_episodes, rig.folder, ["e1"])).items()
    assert path.suffix == ".journal" and "traces compact" in problem and not TraceReader(rig.folder).read(["e1"])
    with pytest.raises(openai.RateLimitError, match="being deleted"):
        await rig.ask([user("a")])
    await other.close()
    assert not await asyncio.to_thread(finish_deleting, rig.folder) and not stored(rig.folder)
    await rig.ask([user("a")])


async def test_while_a_gateway_runs_a_filter_spares_what_is_not_yet_scored(tmp_path):
    await write(tmp_path, played("scored"), played("ended", None), played("open", None, status="open"))
    with Dataset(tmp_path) as dataset:
        dataset.prepare()
        choice = choose(dataset, Filter(origin="policy"))
        assert (choice.episode_ids, choice.calls, choice.busy) == (["scored", "ended", "open"], 3, [])
        writer = TraceWriter(tmp_path)
        choice = choose(dataset, Filter(origin="policy"))
        assert (choice.episode_ids, choice.calls, choice.busy) == (["scored"], 1, ["ended", "open"])
        assert choose(dataset, Filter(episode=("open",))).episode_ids == ["open"]
        await writer.close()
