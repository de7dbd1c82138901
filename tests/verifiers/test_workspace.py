import os
import stat
from contextlib import contextmanager

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from rolltap.core.errors import RolltapError
from rolltap.sandbox.paths import scratch_folder
from rolltap.traces.types import Change
from rolltap.verifiers.workspace import Unwieldy, apply_changes, changes_of, cleared, copy_into, differences, walk

_entries = st.dictionaries(
    st.lists(st.sampled_from("ab"), min_size=1, max_size=3).map("/".join),
    st.tuples(
        st.sampled_from(["file", "folder", "link", "pipe"]),
        st.sampled_from([b"x", b"y", b"\xff"]),
        st.sampled_from([0o755, 0o700, 0o644, 0o600]),
    ),
    max_size=5,
)


@contextmanager
def copy_of(folder):
    with scratch_folder() as copy:
        copy_into(folder, copy)
        yield copy


def build(root, entries):
    for name, (kind, content, mode) in entries.items():
        path = cleared(root, name)
        if kind == "folder":
            path.mkdir(mode | 0o100)
        elif kind == "pipe":
            os.mkfifo(path, mode)
        elif kind == "link":
            path.symlink_to(os.fsdecode(content))
        else:
            path.write_bytes(content)
            path.chmod(mode)


@settings(suppress_health_check=list(HealthCheck))
@given(_entries, _entries)
def test_kept_changes_rebuild_any_workspace(before, after):
    with scratch_folder() as start, scratch_folder() as workspace:
        build(start, before)
        build(workspace, after)
        with copy_of(start) as rebuilt:
            assert differences(start, rebuilt) == {}
            apply_changes(rebuilt, changes_of(workspace, differences(start, workspace), 1 << 20))
            assert differences(workspace, rebuilt) == {}


def test_a_change_shows_even_with_its_size_and_time_kept(tmp_path):
    for name in ("same", "edited", "deleted"):
        (tmp_path / name).write_text("1")
    with copy_of(tmp_path) as workspace:
        (workspace / "edited").write_text("2")
        os.utime(workspace / "edited", ns=(0, (tmp_path / "edited").stat().st_mtime_ns))
        (workspace / "deleted").rename(workspace / "added")
        assert differences(tmp_path, workspace) == {"edited": "modified", "deleted": "deleted", "added": "added"}
        assert changes_of(workspace, differences(tmp_path, workspace), 50) is None


def test_modes_and_pipes_are_copied_and_kept(tmp_path):
    (tmp_path / "keys").mkdir()
    (tmp_path / "keys/old").write_text("1")
    with copy_of(tmp_path) as workspace:
        os.mkfifo(workspace / "keys/pipe", 0o600)
        (workspace / "keys/old").chmod(0o600)
        (workspace / "keys").chmod(0o500)
        changed = differences(tmp_path, workspace)
        assert changed == {"keys": "chmod", "keys/old": "chmod", "keys/pipe": "added"}
        with copy_of(workspace) as copy, copy_of(tmp_path) as rebuilt:
            apply_changes(rebuilt, changes_of(workspace, changed, 1000))
            for folder in (copy, rebuilt):
                modes = [stat.filemode(status.st_mode) for status in walk(folder).values()]
                assert modes == ["dr-x------", "-rw-------", "prw-------"]
            assert not cleared(copy, "keys").exists()


def test_nothing_is_written_through_a_link_or_outside(tmp_path):
    (outside := tmp_path / "outside").mkdir()
    (workspace := tmp_path / "work").mkdir()
    apply_changes(workspace, (Change("a", "link", str(outside)), Change("a/b", "file", "x")))
    assert (os.listdir(outside), (workspace / "a" / "b").read_text()) == ([], "x")
    for name in ("../outside/b", str(outside / "b"), ""):
        with pytest.raises(RolltapError, match="not a path inside"):
            apply_changes(workspace, (Change(name, "file"),))


def test_a_small_workspace_cannot_make_a_huge_copy(tmp_path):
    (tmp_path / "a").write_bytes(b"x" * 10_000)
    os.link(tmp_path / "a", tmp_path / "b")
    with copy_of(tmp_path) as copy:
        assert len({status.st_ino for status in walk(copy).values()}) == 1
    os.truncate(tmp_path / "a", 2 << 30)
    with pytest.raises(Unwieldy), copy_of(tmp_path):
        pass
    os.truncate(tmp_path / "a", 0)
