"""The gateway knows when it cannot record calls, and when it can again."""

import errno
import os

from rolltap.core.errors import RolltapError
from rolltap.gateway.episodes import health
from rolltap.traces.store.reader import TraceReader
from scripted import user


async def call_status(rig):
    return (await rig.post("/v1/chat/completions", {"messages": [user("hi")]}))[0]


async def test_a_folder_that_cannot_be_written_is_noticed_with_no_call(rig):
    assert await rig.gateway.episodes.health.can_record()
    moved = (rig.folder / "journal").rename(rig.folder / "moved")
    assert not await rig.gateway.episodes.health.can_record()
    moved.rename(rig.folder / "journal")
    assert await rig.gateway.episodes.health.can_record()


async def test_a_folder_that_cannot_be_read(rig, monkeypatch):
    def refuse(*_):
        raise RolltapError("a file has a newer format")

    monkeypatch.setattr(TraceReader, "read", refuse)
    assert not await rig.gateway.episodes.health.can_record()


async def test_a_failed_write_counts_until_one_succeeds_or_it_is_old(rig, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    async def fail_a_call():
        with monkeypatch.context() as patch:
            patch.setattr(os, "fsync", full)
            assert await call_status(rig) == 503
        assert not await rig.gateway.episodes.health.can_record()

    await fail_a_call()
    assert await call_status(rig) == 200
    assert await rig.gateway.episodes.health.can_record()

    await fail_a_call()
    monkeypatch.setattr(health, "FAILURE_SECONDS", 0)
    assert await rig.gateway.episodes.health.can_record()


async def test_the_health_route_fails_while_calls_cannot_be_recorded(rig):
    (rig.folder / "journal").rename(rig.folder / "moved")
    async with rig.http.get(f"{rig.url}/health") as response:
        assert (response.status, await response.json()) == (503, {"status": "calls cannot be recorded"})
