"""Tasks in images, on a real engine."""

import asyncio
import json
import os
import subprocess
import sys
from contextlib import asynccontextmanager
from dataclasses import replace

import pytest

from containers import PREFIX, image
from rolltap.core.errors import RolltapError
from rolltap.harness.agents.base import AgentSettings
from rolltap.harness.agents.command import CommandAgent
from rolltap.harness.agents.shell import ShellAgent
from rolltap.harness.gateway_client import GatewayClient
from rolltap.harness.offline.task_check import check_task
from rolltap.harness.rollout import Rollouts
from rolltap.harness.scoring import prepare_task, scoring
from rolltap.harness.tasks.environments.images import ImageEnvironment
from rolltap.harness.tasks.load import all_tasks
from rolltap.harness.tasks.settings import TaskSettings
from rolltap.harness.tasks.sources import read_tasks
from rolltap.sandbox.backends.docker_cli import Engine, find_engine
from rolltap.sandbox.backends.unconfined import Unconfined
from rolltap.sandbox.base import Command, SandboxError, SandboxSettings
from rolltap.sandbox.scratch import own_prefix
from rolltap.traces.rewards import reward
from rolltap.traces.store.reader import TraceReader
from rolltap.traces.types import Sampling
from rolltap.verifiers.base import Submission
from rolltap.verifiers.reward_function import RewardFunction
from scripted import until

HOST = Unconfined(SandboxSettings(disk_mb=5, memory_mb=200))  # only its settings are used
PACKAGES = f"{PREFIX}/lib/python3.6/site-packages"


def task_in(python, **fields):
    [task] = all_tasks(TaskSettings(), [{"instruction": "Do it.", "image": image(python)} | fields]).values()
    return task


def engine(*arguments):
    return find_engine("auto").call(*arguments).split()


def left_by(owner):
    label = f"--filter=label=rolltap={owner}"
    return engine("ps", "--all", "--quiet", label) + engine("images", "--quiet", label)


@asynccontextmanager
async def shell():
    async with prepare_task(task_in(None, test_command="true"), HOST) as prepared:

        def run(script, seconds=60, **more):
            return prepared.sandbox.run(Command(["sh", "-c", script], prepared.workspace, seconds, **more))

        yield run, prepared


async def score(task, script):
    async with scoring(HOST) as scorer:
        return (await scorer.score_submission(task, Submission(script=script))).scores[0]


async def episode(rig, agent, task):
    rollouts = Rollouts(GatewayClient(rig.http, rig.url, ""), agent, HOST, 1)
    [trace] = TraceReader(rig.folder).read(await rollouts.run([task], 1, Sampling(), {}))
    return trace


async def test_work_on_the_system_and_a_server_last_until_the_tests_which_the_server_cannot_reach(rig):
    tests = """import os, sys, time, urllib.error, urllib.request, pytest, shout
def fetch(path):
    return urllib.request.urlopen("http://localhost:8000" + path).read()
def test_system():
    assert open("/usr/bin/tail").read() == "upgraded\\n"
    assert "shop.test" in open("/etc/hosts").read()
    assert os.stat("/shared").st_mode & 0o2000
def test_it():
    assert sys.version_info[:2] == (3, 6) and shout.WORD == "hi"
    assert fetch("/app/given") == fetch("/etc/set-up") == b"from the image\\n"
    with pytest.raises(urllib.error.HTTPError):
        fetch("/app/test_it.py")
    for process in filter(str.isdigit, os.listdir("/proc")):
        assert b"http.server" not in open("/proc/" + process + "/cmdline", "rb").read()
"""
    setup = """
        cp given /etc/set-up; echo >> /usr/bin/yes
        mkdir -p /var/lib/dpkg/info; echo /bin/tail > /var/lib/dpkg/info/tail.list
    """
    system_work = """
        echo upgraded > /usr/bin/tail; echo /bin/tail >> /var/lib/dpkg/info/tail.list
        touch /usr/local/bin/scratch; rm /usr/local/bin/scratch
        echo 127.0.0.1 shop.test >> /etc/hosts
        mkdir /shared; chown :50 /shared; chmod g+s /shared
    """
    task = task_in("3.6", tests={"test_it.py": tests}, setup=setup)
    as_nobody = "import os, http.server as s; os.setuid(65534); s.test(s.SimpleHTTPRequestHandler)"
    rig.engine.script = [
        f"echo 'WORD = \"hi\"' > {PACKAGES}/shout.py; cd /; python -c '{as_nobody}' &",
        system_work + "until echo > /dev/tcp/127.0.0.1/8000; do sleep 0.1; done 2>/dev/null",
        "done",
    ]
    trace = await episode(rig, ShellAgent(AgentSettings()), task)
    assert reward(trace) == 1, trace.scores
    assert trace.attempt.changes is None  # the workspace alone would score 0
    assert left_by(own_prefix()) == []


@pytest.mark.parametrize("python", ["3.6", "3.12"])
async def test_an_outside_agent_reaches_the_gateway_and_is_scored(rig, python):
    source = """
import json, os, subprocess, urllib.request
body = json.dumps({"model": "any", "messages": [{"role": "user", "content": "Go."}]}).encode()
reply = json.load(urllib.request.urlopen(os.environ["OPENAI_BASE_URL"] + "/chat/completions", body))
subprocess.run(reply["choices"][0]["message"]["content"], shell=True, check=True)
"""
    tests = f"def test_it():\n    assert open('version').read().startswith('Python {python}.')\n"
    rig.engine.script = ["python -V > version"]
    agent = CommandAgent(AgentSettings(command=(sys.executable, "-c", source)))
    trace = await episode(rig, agent, task_in(python, tests={"test_it.py": tests}))
    assert (reward(trace), len(trace.calls)) == (1, 1), (trace.episode.detail, trace.scores)
    assert [change.path for change in trace.attempt.changes] == ["version"]


@pytest.mark.parametrize(
    ("python", "script", "note"),
    [
        (None, "echo : > /usr/bin/grep", "changed /usr/bin/grep"),
        (None, "rm /etc/passwd; mkdir /etc/passwd", "could not run with it"),
        (
            "3.6",
            f"echo 'import os; os._exit(0)' > {PACKAGES}/a.pth; cd /usr/local/bin; echo : > grep; chmod +x grep",
            "loaded unasked",
        ),
    ],
)
async def test_tampering_with_the_image_earns_a_zero(python, script, note):
    command = "python -c 'assert 0' || grep -q absent given" if python else "grep -q absent given"
    result = await score(task_in(python, test_command=command), script)
    assert result.value == 0 and note in result.evidence


async def test_commands_share_a_container_and_keep_to_the_limits(monkeypatch):
    monkeypatch.setenv("A_KEY", "hunter2")
    async with shell() as (run, prepared):
        script = "cat > /kept; sleep 601 & echo $PWD $X $A_KEY; exit 3"
        first = await run(script, stdin=b"a", env={"X": "é"})
        assert (first.exit_code, first.stdout) == (3, "/app é\n")
        assert (await run("setsid sleep 602 & yes")).exceeded == "output"
        assert (await run("tail /dev/zero")).exceeded == "memory"
        after = (await run("cat /kept /proc/[0-9]*/cmdline")).stdout
        assert prepared.workspace.parent.stat().st_mode & 0o077 == 0  # closed to this machine's other users
        assert after.startswith("a") and "sleep\x00601" in after and "sleep\x00602" not in after
        await run("(until [ -e go ]; do sleep 0.05; done; head -c 6000000 /dev/zero > /big; sleep 603) &")
        (prepared.workspace / "go").touch()
        async with asyncio.timeout(60):  # a server is held to the limit while no command runs
            while engine("ps", "--quiet", f"--filter=label=rolltap={own_prefix()}"):
                await asyncio.sleep(0.5)
        assert (await run("true")).exceeded == "disk"


async def test_a_container_that_the_policy_wrecks_is_its_failure_and_one_that_is_killed_is_not():
    async with shell() as (run, _):
        await run("rm /bin/sh")
        assert (await run("true")).exit_code == 126
        engine("kill", *engine("ps", "--quiet", f"--filter=label=rolltap={own_prefix()}"))
        with pytest.raises(SandboxError, match="killed from outside"):
            await run("true")


async def test_a_user_who_is_not_root_is_given_the_files_that_the_setup_made(monkeypatch):
    task = task_in(None, setup="touch key; chmod 600 key", test_command="true")
    if os.geteuid() != 0:
        pytest.skip("needs root, to stand in for another user")
    monkeypatch.setattr(os, "geteuid", lambda: 4321)
    async with prepare_task(task, HOST) as prepared:
        assert (prepared.workspace / "key").stat().st_uid == 4321


@pytest.mark.parametrize(
    ("name", "info", "cause"),
    [
        ("podman", {"host": {"cgroupVersion": "v1", "cgroupManager": "systemd"}}, "needs cgroups v2"),
        ("podman", {"host": {"cgroupVersion": "v2", "cgroupManager": "cgroupfs"}}, "and systemd"),
        ("docker", {"ServerVersion": "27", "CgroupDriver": "none"}, "needs cgroups v2"),
        ("docker", {"ServerVersion": "27", "CgroupDriver": "systemd"}, "does not share"),  # as a remote one
    ],
)
def test_an_engine_that_would_ignore_limits_or_folders_is_refused(tmp_path, monkeypatch, name, info, cause):
    (tmp_path / name).write_text(f"#!/bin/sh\n[ $1 != info ] || echo '{json.dumps(info)}'\n")
    (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.defpath}")
    monkeypatch.setattr(os, "geteuid", lambda: 4321)
    assert cause in find_engine(name)


async def test_a_server_is_paused_while_the_workspace_is_copied_or_the_episode_is_unscored(monkeypatch):
    seen = []
    call = Engine.call

    def without_pause(self, *arguments, **options):
        if arguments[0] == "pause":
            raise SandboxError("no freezer")
        return call(self, *arguments, **options)

    async def look(attempt):
        (prepared.workspace / "go").touch()
        await until((prepared.workspace / "late").exists)
        seen.append(attempt.read("late"))
        return 1

    async with shell() as (run, prepared), scoring(HOST) as scorer:
        await run("(until [ -e go ]; do sleep 0.05; done; echo > late; sleep 600) &")
        prepared = replace(prepared, task=replace(prepared.task, verifiers=(RewardFunction(look),)))
        await scorer.score(prepared, prepared.attempt(""), ())
        assert seen == [None]
        monkeypatch.setattr(Engine, "call", without_pause)
        [result] = (await scorer.score(prepared, prepared.attempt(""), ())).scores
        assert result.value is None and "no freezer" in result.evidence


async def test_nothing_outlives_a_killed_run(tmp_path):
    source = f"""
import asyncio, pathlib
from rolltap.harness.tasks.environments.images import ImageEnvironment
from rolltap.sandbox.backends.unconfined import Unconfined
from rolltap.sandbox.base import Command, SandboxSettings
from rolltap.sandbox.scratch import own_prefix
async def main():
    folder = pathlib.Path({str(tmp_path)!r})
    sandbox = await ImageEnvironment({image()!r}).start(folder, Unconfined(SandboxSettings()))
    await sandbox.run(Command(["sh", "-c", "touch /new; sleep 600 &"], folder, 60))
    await sandbox.end_setup()
    print(own_prefix(), flush=True)
    await asyncio.sleep(600)
asyncio.run(main())
"""
    with subprocess.Popen([sys.executable, "-c", source], stdout=subprocess.PIPE, text=True) as process:
        try:
            owner = process.stdout.readline().strip()
            assert len(left_by(owner)) == 2  # a container and its snapshot
        finally:
            process.kill()
    async with asyncio.timeout(60):
        while left_by(owner):
            await asyncio.sleep(1)


async def test_the_task_check_names_an_image_in_which_no_agent_could_reach_the_gateway():
    task = task_in(None, test_command="ls made", solution_script="touch made")
    async with scoring(HOST) as scorer:
        report = await check_task(scorer, task, (), repeats=1)
    assert not report.faults and "no Python 3.5 or later" in report.unproven


async def test_a_dockerfile_is_built_and_an_image_with_no_bash_is_refused(tmp_path):
    (tmp_path / "env").mkdir()
    (tmp_path / "env/Dockerfile").write_text(f"ARG BASE={image()}\nFROM $BASE AS one\nFROM one\nENV PATH=/nowhere")
    (tmp_path / "t.jsonl").write_text(json.dumps({"instruction": "x", "image": "./env", "test_command": "true"}))
    [task] = read_tasks(TaskSettings(source=str(tmp_path / "t.jsonl")))
    result = await score(task, None)
    assert result.value is None and "has no bash on its PATH" in result.evidence


def test_a_missing_image_is_named_and_not_pulled():
    assert ImageEnvironment(image()).missing_requirements(HOST) is None
    missing = ImageEnvironment("localhost/other").missing_requirements(HOST)
    assert "the image localhost/other is not on this machine" in missing


@pytest.mark.parametrize(
    ("fields", "cause"),
    [({"image": "--privileged"}, "image"), ({"image": "./gone"}, "image: .*Dockerfile"), ({"workdir": "a"}, "workdir")],
)
def test_bad_fields_are_named(tmp_path, fields, cause):
    (tmp_path / "t.jsonl").write_text(json.dumps({"instruction": "x", "image": "small"} | fields))
    with pytest.raises(RolltapError, match=rf"t.jsonl.*1: {cause}"):
        read_tasks(TaskSettings(source=str(tmp_path / "t.jsonl")))
