"""The index on disk gives what reading the folder gives, and keeps nothing of a deleted episode."""

import os
import random
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from folders import command, played, spoil_pages, write
from rolltap.traces.failures.report import failure_groups
from rolltap.traces.query import catalog, dataset
from rolltap.traces.query.dataset import EVERY, Dataset
from rolltap.traces.store import saved_index
from rolltap.traces.store.compact import Compactor
from rolltap.traces.store.delete import delete_episodes
from rolltap.traces.store.tombstones import write_tombstones
from rolltap.traces.store.writer import TraceWriter
from rolltap.traces.types import Score


@pytest.fixture(autouse=True)
def always_saving(monkeypatch):
    monkeypatch.setattr(catalog, "WORTH_SAVING", 1)


def failed(key, evidence="the file is missing"):
    return [*played(key, None), Score(episode_id=key, value=0, evidence=evidence)]


@pytest.fixture
async def folder(tmp_path):
    await write(tmp_path / "it's", played("good"), failed("bad"))
    return await write(tmp_path / "it's", played("fine"), failed("worse"))


def seen(folder, use_index=True):
    with Dataset(folder, use_index=use_index) as opened:
        opened.prepare(classify=True)
        rows = opened.query("SELECT * EXCLUDE (stored_bytes) FROM chosen ORDER BY episode_id")
        traces = opened.reader.read([row["episode_id"] for row in rows])
        return rows, traces, failure_groups(opened, EVERY), opened.problems


def indexes(folder):
    return list(folder.glob(".index/*"))


def test_the_second_opening_reads_and_classifies_nothing_even_after_a_rename(folder, monkeypatch):
    umask = os.umask(0)
    try:
        first = seen(folder)
    finally:
        os.umask(umask)
    [index] = indexes(folder)
    assert (index.parent.stat().st_mode & 0o777, index.stat().st_mode & 0o777) == (0o700, 0o600)
    monkeypatch.setattr(catalog, "file_columns", None)
    monkeypatch.setattr(dataset, "diagnose", None)
    assert seen(folder.rename(folder.with_name("moved"))) == first


async def test_whatever_happens_to_the_folder_it_shows_what_the_files_hold(folder):
    rng = random.Random(0)
    writer = TraceWriter(folder)

    async def add_to_journal():
        await writer.append(failed(f"e{rng.randrange(3)}", evidence=f"{rng.random()} is too small"))

    async def rescore():
        await write(folder, [Score(episode_id=rng.choice(["good", "bad"]), value=rng.randrange(2))])

    async def merge():
        Compactor(folder).compact()

    async def remove():
        min(folder.glob("episodes/*")).unlink()

    async def damage_and_mend():
        path = max(folder.glob("scores/*"))
        sound = path.read_bytes()
        spoil_pages(path)
        assert seen(folder) == seen(folder, use_index=False)
        path.write_bytes(sound)

    changes = [add_to_journal, rescore, merge, remove, damage_and_mend]
    rng.shuffle(changes)
    seen(folder)
    for change in [*changes, writer.close]:
        await change()
        assert seen(folder) == seen(folder, use_index=False), change


@pytest.mark.parametrize("fault", ["cut", "flipped", "another folder's"])
async def test_a_corrupt_or_foreign_index_is_replaced(folder, tmp_path, fault):
    expected = seen(folder)
    [index] = indexes(folder)
    data = bytearray(index.read_bytes())
    if fault == "cut":
        data = data[: len(data) // 2]
    elif fault == "flipped":
        data[20_000::5000] = bytes(byte ^ 1 for byte in data[20_000::5000])
    else:
        seen(await write(tmp_path / "other", failed("stranger")))
        data = indexes(tmp_path / "other")[0].read_bytes()
    index.write_bytes(data)
    assert seen(folder) == expected
    assert indexes(folder) == [index] and index.read_bytes() != data


def test_an_index_from_other_code_is_not_opened(folder, monkeypatch):
    seen(folder)
    before = indexes(folder)
    monkeypatch.setattr(saved_index, "_source_digest", lambda: "a later release")
    seen(folder)
    assert len(indexes(folder)) == 1 and indexes(folder) != before


def test_a_folder_that_cannot_take_an_index_opens_all_the_same(folder, tmp_path):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/data.duckdb").touch()
    (folder / ".index").symlink_to(tmp_path / "mine")
    assert len(seen(folder)[0]) == 4
    assert not delete_episodes(folder, ["bad"]) and os.listdir(tmp_path / "mine") == ["data.duckdb"]


def test_two_readers_may_save_at_once(folder):
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(seen, [folder, folder])
    assert first == second == seen(folder) and len(indexes(folder)) == 1


def test_an_interrupted_reader_saves_nothing(folder, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    with Dataset(folder) as opened:
        opened.prepare()
        shutil.copy(max(folder.glob("calls/*")), folder / "calls/copy.parquet")
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(catalog.Catalog, "_add", interrupt)
            opened.prepare()
    assert not indexes(folder)


@pytest.mark.parametrize("deletion", ["begun", "ended"])
def test_a_reader_that_still_remembers_a_deleted_episode_cannot_save_it(folder, monkeypatch, deletion):
    with Dataset(folder) as opened:
        opened.prepare(classify=True)
        monkeypatch.setattr(opened.catalog, "refresh", lambda: 0)  # as if the deletion came just after it
        if deletion == "begun":
            write_tombstones(folder / "journal", ["bad"])
        else:
            delete_episodes(folder, ["bad"])
    assert not indexes(folder)


async def test_prune_leaves_nothing_of_the_episode_in_any_index(folder):
    await write(folder, failed("hunter2", evidence="the password is hunter2"))
    seen(folder)
    [index] = indexes(folder)
    assert b"hunter2" in index.read_bytes()
    shutil.copy(index, index.with_name(f".{index.name}.partial"))  # as a crash leaves one
    command("prune", folder, "--episode", "hunter2", "--yes")
    assert not [path for path in indexes(folder) if b"hunter2" in path.read_bytes()]
