"""A run that fails to start leaves the earlier run of its name where it was."""

import asyncio
import json
from pathlib import Path

import pytest

from rolltap.core.errors import RolltapError
from rolltap.orchestrator.config import load_config
from rolltap.orchestrator.folder import STATE, claim_folder
from rolltap.traces.store.writer import TraceWriter
from rolltap.traces.types import Call, Episode

CONFIG = load_config("smoke")


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def record_call(folder, status, phase):
    async def record():
        writer = TraceWriter(folder / "traces")
        episode = Episode(episode_id="e", metadata=json.dumps({"phase": phase}))
        await writer.append([episode, Call(call_id="c", episode_id="e", status=status)])
        await writer.close()

    asyncio.run(record())


@pytest.fixture
def finished(tmp_path):
    folder = tmp_path / "runs" / "smoke-eval"
    with claim_folder(folder, CONFIG, resume=False):
        (folder / STATE).write_text("{}")
        (folder / "report.json").write_text(json.dumps({"seconds": 1, "stopped": "a budget"}))
        (folder / "gateway.log").write_text("the earlier log")
    return folder


@pytest.mark.parametrize("resume", [True, False])
@pytest.mark.parametrize("error", [RolltapError("no weights"), KeyboardInterrupt(), MemoryError()])
def test_the_finished_run_stays(finished, error, resume):
    before = contents(finished)
    with pytest.raises(type(error)), claim_folder(finished, load_config("smoke", ["seed=5"]), resume):
        raise error
    assert contents(finished) == before
    assert list(finished.parent.iterdir()) == [finished]


def test_the_error_names_the_failed_starts_log(finished):
    before = contents(finished)
    for cause in ("first cause", "second cause"):
        with pytest.raises(RolltapError) as raised, claim_folder(finished, CONFIG, resume=False):
            (finished / "gateway.log").write_text(cause)
            raise RolltapError(f"the gateway died as it started; see {finished / 'gateway.log'}")
        assert Path(str(raised.value).partition("see ")[2]).read_text() == cause
    assert contents(finished) == before


@pytest.mark.parametrize(
    ("status", "phase", "started"),
    [("failed", "heldout", False), ("delivered", "trial", False), ("delivered", "heldout", True)],
)
def test_a_run_has_started_once_its_model_has_replied(finished, status, phase, started):
    before = contents(finished)
    with pytest.raises(KeyboardInterrupt), claim_folder(finished, CONFIG, resume=False):
        record_call(finished, status, phase)
        raise KeyboardInterrupt
    assert contents(finished.with_name("smoke-eval.1") if started else finished) == before


def test_a_run_that_can_be_resumed_keeps_the_name(finished):
    with pytest.raises(KeyboardInterrupt), claim_folder(finished, CONFIG, resume=False):
        (finished / STATE).write_text('{"step": 1}')
        raise KeyboardInterrupt
    assert (finished / STATE).read_text() == '{"step": 1}'


def test_a_stopped_run_keeps_its_report_if_it_fails_to_resume_with_other_guards(finished):
    before = contents(finished)
    with pytest.raises(RolltapError), claim_folder(finished, load_config("smoke", ["guards.seconds=9"]), resume=True):
        (finished / "report.json").unlink()
        raise RolltapError("no weights")
    assert contents(finished) == before


def test_an_engine_that_fails_to_open_leaves_the_finished_evaluation(finished, cli, tmp_path):
    before = contents(finished)
    (tmp_path / "broken.py").write_text("def open_engine(*_):\n    raise RuntimeError('no weights')\n")
    cli("eval", "smoke", "engine.kind=broken.py:open_engine", ok=False)
    assert (finished.with_name(".smoke-eval.failed") / "config.toml").exists()
    assert contents(finished) == before
