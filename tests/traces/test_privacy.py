"""Traces, their copies and their exports are their owner's alone, whatever the umask."""

import os

import pytest

from folders import EXPORTS, command, played, write
from rolltap.traces.store.mirror import Mirror
from rolltap.traces.store.tombstones import write_tombstones
from rolltap.traces.store.writer import TraceWriter


@pytest.fixture(autouse=True)
def open_umask():
    before = os.umask(0)
    yield
    os.umask(before)


def open_to_others(root):
    return [path for path in (root, *root.rglob("*")) if path.stat().st_mode & 0o077]


async def test_journals_tables_and_copies(tmp_path):
    folder = await write(tmp_path / "traces", played("first"))
    writer = TraceWriter(folder)
    await writer.append(played("second") + played("third"))
    assert list(folder.glob("journal/*.journal")) and not open_to_others(folder)
    await writer.close()

    write_tombstones(folder / "journal", ["first"])
    assert not open_to_others(folder)
    (folder / "findings").rmdir()
    command("compact", folder)
    Mirror(folder, str(tmp_path / "shared"), "run").copy()
    [copy] = (tmp_path / "shared").iterdir()
    assert list(copy.glob("calls/*")) and not open_to_others(copy) + open_to_others(folder)


async def test_a_folder_that_the_user_made_keeps_its_own_mode(tmp_path):
    (tmp_path / "project").mkdir(0o755)
    folder = await write(tmp_path / "project", played("first"))
    assert open_to_others(folder) == [folder]


@pytest.mark.parametrize(("form", "ending"), [*EXPORTS.items(), ("sft", "jsonl.gz")])
async def test_exports(tmp_path, form, ending):
    folder = await write(tmp_path / "traces", played("first"))
    out = tmp_path / f"out.{ending}"
    for left_before in (out, tmp_path / f".{out.name}.partial"):
        left_before.touch(0o666)
    command("export", folder, "--format", form, "--out", out)
    assert out.stat().st_mode & 0o777 == 0o600
