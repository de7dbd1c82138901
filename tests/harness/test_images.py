"""Images, on a stand-in for the engine. ROLLTAP_TEST_IMAGE names a local image with python3, for a real engine."""

import asyncio
import json
import os
import uuid
from contextlib import suppress

import psutil
import pytest

from containers import calls, stand_in_engine
from rolltap.core.errors import RolltapError
from rolltap.harness.tasks.environments.images import ImageEnvironment
from rolltap.harness.tasks.settings import TaskSettings
from rolltap.harness.tasks.sources import read_tasks
from rolltap.sandbox.backends.unconfined import Unconfined
from rolltap.sandbox.base import BRIDGE_PORT, Command, SandboxError, SandboxSettings
from rolltap.sandbox.paths import scratch_folder
from scripted import until

HOST = Unconfined(SandboxSettings(disk_mb=5))  # only its settings are used


@pytest.fixture
def state(tmp_path, monkeypatch):
    return stand_in_engine(tmp_path / "engine", monkeypatch)


@pytest.fixture
def workspace():
    with scratch_folder() as folder:
        yield folder


@pytest.fixture(params=["stand-in", "real"])
async def run(request, workspace):
    if request.param == "stand-in":
        request.getfixturevalue("state")
    elif "ROLLTAP_TEST_IMAGE" not in os.environ:
        pytest.skip("set ROLLTAP_TEST_IMAGE to a local image, on a machine with Docker or Podman")
    image = "small" if request.param == "stand-in" else os.environ["ROLLTAP_TEST_IMAGE"]
    container = await ImageEnvironment(image, "/app").start(workspace, HOST)
    return lambda script, seconds=60, **more: container.run(Command(["sh", "-c", script], workspace, seconds, **more))


async def test_only_the_workspace_lasts(run, monkeypatch):
    monkeypatch.setenv("A_KEY", "hunter2")
    first = await run("cat > kept; touch /tmp/lost /lost; echo $PWD $X $A_KEY; exit 3", stdin=b"a", env={"X": "é"})
    assert (first.exit_code, first.stdout, "Read-only" in first.stderr) == (3, "/app é\n", True)
    assert (await run("cat kept; test -e /tmp/lost || echo b")).stdout == "ab\n"
    assert (await run("head -c 6000000 /dev/zero > big")).exceeded == "disk"


async def test_the_bridge(run, tmp_path):
    async def greet(_, writer):
        writer.write(b"hello")
        writer.close()

    ask = f"import socket; print(socket.create_connection(('127.0.0.1', {BRIDGE_PORT})).recv(5).decode())"
    async with await asyncio.start_unix_server(greet, tmp_path / "s"):
        assert (await run(f'python3 -c "{ask}"', bridge=tmp_path / "s")).stdout == "hello\n"


@pytest.mark.parametrize("ending", ["output", "cancel"])
async def test_nothing_is_left_running(run, workspace, ending):
    marker = uuid.uuid4().hex
    script = f"exec 2>&-; sh -c 'sleep 60; : {marker}' >&- & touch up; {'yes' if ending == 'output' else ''}\n"
    task = asyncio.ensure_future(run(script + "exec >&-; wait"))
    await until((workspace / "up").exists)
    if ending == "cancel":
        task.cancel()
    with suppress(asyncio.CancelledError):
        assert (await task).exceeded == "output"
    await until(lambda: not any(marker in str(p.info["cmdline"]) for p in psutil.process_iter(["cmdline"])))


async def test_what_the_engine_is_asked(state, workspace):
    container = await ImageEnvironment("small").start(workspace, HOST)
    assert (await container.run(Command(["cat", "given"], workspace, 60))).stdout == "from the image\n"
    asked = " ".join(calls(state, "create")[-1])
    for option in ("--network none", "--pull never", "--cap-drop=ALL", "--read-only", "--memory=2048m", "--pids-limit"):
        assert option in asked
    assert list(state.glob("rolltap-*")) == []
    with pytest.raises(SandboxError, match="descriptors"):
        await container.run(Command(["true"], workspace, 60, pass_fds=[0]))


async def test_a_workdir_that_the_image_lacks_starts_empty(state, workspace):
    assert (await ImageEnvironment("small", "/new").start(workspace, HOST)).workdir == "/new"
    assert list(workspace.iterdir()) == []


async def test_a_dockerfile_is_built_once(state, tmp_path):
    (tmp_path / "env").mkdir()
    (tmp_path / "env/Dockerfile").write_text("ARG BASE=small\nFROM $BASE AS one\nFROM one\nCOPY a /app/")
    (tmp_path / "env/a").write_text("built")
    (tmp_path / "t.jsonl").write_text(json.dumps({"instruction": "x", "image": "./env"}))
    [task] = read_tasks(TaskSettings(source=str(tmp_path / "t.jsonl")))
    with scratch_folder() as one, scratch_folder() as two:
        await asyncio.gather(task.environment.start(one, HOST), task.environment.start(two, HOST))
        assert (two / "a").read_text() == "built" and len(calls(state, "build")) == 1


def test_a_missing_image_is_named_and_not_pulled(state):
    assert ImageEnvironment("small").missing_requirements(HOST) is None
    assert "the image other is not on this machine" in ImageEnvironment("other").missing_requirements(HOST)
    assert not calls(state, "pull")


def test_a_client_with_no_daemon_is_no_engine(state):
    (state / "no daemon").touch()
    unmet = ImageEnvironment("small").missing_requirements(Unconfined(SandboxSettings(engine="docker")))
    assert "needs Docker or Podman (docker is installed, but `docker info` reaches no engine)" in unmet


@pytest.mark.parametrize(
    ("fields", "cause"),
    [({"image": "--privileged"}, "image"), ({"image": "./gone"}, "image: .*Dockerfile"), ({"workdir": "a"}, "workdir")],
)
def test_bad_fields_are_named(tmp_path, fields, cause):
    (tmp_path / "t.jsonl").write_text(json.dumps({"instruction": "x", "image": "small"} | fields))
    with pytest.raises(RolltapError, match=rf"t.jsonl.*1: {cause}"):
        read_tasks(TaskSettings(source=str(tmp_path / "t.jsonl")))
