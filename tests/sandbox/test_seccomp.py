import hashlib
import os
from types import SimpleNamespace

import pytest

from rolltap.sandbox.base import SandboxError
from rolltap.sandbox.seccomp import bubblewrap_filter, compute_only_filter, landlock_filter


@pytest.mark.parametrize(
    ("machine", "digests"),
    [
        ("x86_64", ["0abfc3a618c4", "1b4557b81e1a", "798844c4ddf7", "84568c779998"]),
        ("aarch64", ["96e864263f7e", "383a0910c9b8", "f69f3b6a23b8", "10de4a1f09a0"]),
    ],
)
def test_no_filter_changes_by_accident(monkeypatch, machine, digests):
    """The other tests run a filter only on this machine's architecture."""
    monkeypatch.setattr(os, "uname", lambda: SimpleNamespace(machine=machine))
    filters = [bubblewrap_filter(), landlock_filter(tcp=False), landlock_filter(tcp=True), compute_only_filter()]
    assert [hashlib.sha256(code).hexdigest()[:12] for code in filters] == digests


def test_an_unknown_architecture_gets_no_landlock_and_no_standing_workers(monkeypatch):
    monkeypatch.setattr(os, "uname", lambda: SimpleNamespace(machine="riscv64"))
    assert compute_only_filter() is None
    with pytest.raises(SandboxError, match="only on x86_64 and aarch64"):
        landlock_filter(tcp=False)
