import os

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from rolltap.sandbox.paths import scratch_folder
from rolltap.traces.errors import RolltapError
from rolltap.traces.types import Change
from rolltap.verifiers.workspace import Unwieldy, apply_changes, changes_of, cleared, copy_of, differences, walk

_entries = st.dictionaries(
    st.lists(st.sampled_from("ab"), min_size=1, max_size=3).map("/".join),
    st.tuples(st.sampled_from(["file", "program", "folder", "link"]), st.sampled_from([b"x", b"y", b"\xff"])),
    max_size=5,
)


def build(root, entries):
    for name, (kind, content) in entries.items():
        path = cleared(root, name)
        if kind == "folder":
            path.mkdir()
        elif kind == "link":
            path.symlink_to(os.fsdecode(content))
        else:
            path.write_bytes(content)
            path.chmod(0o755 if kind == "program" else 0o644)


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
        os.mkfifo(workspace / "pipe")
        assert differences(tmp_path, workspace) == {"edited": "modified", "deleted": "deleted", "added": "added"}
        assert changes_of(workspace, differences(tmp_path, workspace), 50) is None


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
