"""Every kind of sandbox against the same commands. All that they reach for is set up by the test itself."""

import asyncio
import errno
import os
import shutil
import socket
import sys
import uuid
from contextlib import suppress

import psutil
import pytest

from rolltap.sandbox.backends.bubblewrap import Bubblewrap
from rolltap.sandbox.backends.landlock import Landlock
from rolltap.sandbox.base import BRIDGE_PORT, Command, Mount, SandboxError, SandboxSettings
from rolltap.sandbox.choose import choose_sandbox
from rolltap.sandbox.defaults import SandboxWithDefaults
from rolltap.sandbox.paths import scratch_folder
from rolltap.sandbox.usage import Meter
from scripted import until

LIMITS = SandboxSettings(memory_mb=200, processes=20, output_kb=64, file_mb=4, disk_mb=10, files=300)
KINDS = {
    "bubblewrap as root": lambda: Bubblewrap(LIMITS, as_root=True),
    "bubblewrap in a user namespace": lambda: Bubblewrap(LIMITS, as_root=False),
    "landlock": lambda: Landlock(LIMITS),
}


@pytest.fixture
def workspace():
    with scratch_folder() as folder:
        yield folder


@pytest.fixture(params=KINDS)
def run(request, workspace):
    if os.geteuid() != 0 and "namespace" not in request.param:
        pytest.skip("needs root")
    sandbox = KINDS[request.param]()

    def run(script, seconds=20, python=False, **options):
        argv = [sys.executable, "-c", script] if python else ["bash", "-c", script]
        return sandbox.run(Command(argv, workspace, seconds, **options))

    return run


def alive(marker):
    return [p for p in psutil.process_iter(["cmdline"]) if marker in " ".join(p.info["cmdline"] or ())]


async def test_ordinary_work(run, workspace):
    (workspace / "sub").mkdir()
    (workspace / "sub/given").write_text("a")
    script = "cat >> sub/given; mv sub/given .; echo $X > $TMPDIR/t; cat $TMPDIR/t; yes | head -1 >&2; exit 3"
    outcome = await run(script, stdin=b"b", env={"X": "é"})
    assert (outcome.exit_code, outcome.stdout, outcome.stderr, outcome.exceeded) == (3, "é\n", "y\n", None)
    assert (workspace / "given").read_text() == "ab"
    assert (await run("import asyncio, msgspec; asyncio.run(asyncio.sleep(0))", python=True)).exit_code == 0


async def test_host_files_and_variables_are_out_of_reach(run, tmp_path, monkeypatch):
    monkeypatch.setenv("A_KEY", "hunter2")
    secret, shown = tmp_path / "secret", tmp_path / "shown"
    secret.write_text("hunter2")
    shown.write_text("public")
    secret.chmod(0o666)
    script = f"env; cat {shown} {secret}; ln -s {secret} l; cat l; ln {secret} h; cat h; chmod 777 {shown}; "
    script += f"echo x > {secret}; echo x > {shown}; echo x > {tmp_path}/new; rm -f {secret}"
    outcome = await run(script, readable=[shown])
    assert "public" in outcome.stdout and "hunter2" not in outcome.stdout
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"secret": "hunter2", "shown": "public"}
    assert not shown.stat().st_mode & 0o002


async def test_only_the_bridge_can_be_reached(run, tmp_path):
    async def greet(_, writer):
        writer.write(b"hello")
        writer.close()

    with socket.create_server(("127.0.0.1", 0)) as tcp, socket.socket(type=socket.SOCK_DGRAM) as udp:
        udp.bind(("127.0.0.1", 0))
        udp.setblocking(False)
        other = await asyncio.start_unix_server(greet, tmp_path / "other.sock")
        bridge = await asyncio.start_unix_server(greet, tmp_path / "bridge.sock")
        for name in ("other.sock", "bridge.sock"):
            (tmp_path / name).chmod(0o666)
        script = f"""
import os, socket
def attempt(name, act):
    try: act(); print(name)
    except (OSError, KeyError): pass
attempt("tcp", lambda: socket.create_connection({tcp.getsockname()}))
attempt("fast open", lambda: socket.socket().sendto(b"x", socket.MSG_FASTOPEN, {tcp.getsockname()}) and os.abort())
attempt("unix", lambda: socket.socket(socket.AF_UNIX).connect({str(tmp_path / "other.sock")!r}))
attempt("", lambda: socket.socket(type=socket.SOCK_DGRAM).sendto(b"x", {udp.getsockname()}))
attempt("", lambda: print(socket.create_connection(("127.0.0.1", os.environ["PORT"])).recv(5).decode()))
"""
        async with other, bridge:
            closed = await run(script, python=True)
            bridged = await run(script, python=True, env={"PORT": BRIDGE_PORT}, bridge=tmp_path / "bridge.sock")
        assert (closed.exit_code, closed.stdout.split(), bridged.stdout.split()) == (0, [], ["hello"])
        with pytest.raises(BlockingIOError):
            udp.recv(1)


@pytest.mark.parametrize(
    ("script", "seconds", "limit"),
    [
        ("sleep 60", 0.5, "time"),
        ("yes", 20, "output"),
        ("for i in $(seq 40); do sleep 60 & done; wait", 20, "processes"),
        ("""for i in 1 2 3; do python -c 'import time; x = b"x" * 10**8; time.sleep(60)' & done; wait""", 20, "memory"),
    ],
)
async def test_limits(run, script, seconds, limit):
    outcome = await run(script, seconds)
    assert outcome.exceeded == limit and len(outcome.stdout) <= 64 * 1024 + 1


async def test_one_large_allocation_or_file_fails(run, workspace):
    assert "MemoryError" in (await run("bytearray(10**9)", python=True)).stderr
    await run("head -c 50M /dev/zero > big")
    assert (workspace / "big").stat().st_size == 4 << 20


@pytest.mark.parametrize("ending", ["exit", "timeout", "cancel"])
async def test_nothing_is_left_running(run, workspace, ending):
    marker = uuid.uuid4().hex
    script = f"setsid sh -c 'touch up; sleep 60; : {marker}' >/dev/null 2>&1 & until [ -e up ]; do sleep .01; done"
    task = asyncio.ensure_future(
        run(script + ("" if ending == "exit" else "; sleep 60"), 2 if ending == "timeout" else 20)
    )
    await until((workspace / "up").exists)
    if ending == "cancel":
        task.cancel()
    with suppress(asyncio.CancelledError):
        await task
    assert alive(marker) == []


async def test_a_command_that_is_cancelled_as_it_starts_ends(run, monkeypatch):
    marker, loop = uuid.uuid4().hex, asyncio.get_running_loop()
    connect = loop.connect_write_pipe

    async def cancelling(*arguments):
        task.cancel()
        await asyncio.sleep(0.2)
        return await connect(*arguments)

    monkeypatch.setattr(loop, "connect_write_pipe", cancelling)
    task = asyncio.ensure_future(run(f"sleep 60; : {marker}"))
    await asyncio.wait([task], timeout=20)
    assert task.cancelled() and alive(marker) == []


async def test_a_sandbox_that_fails_is_not_a_command_that_fails(sandbox, workspace):
    assert (await sandbox.run(Command(["no-such-program"], workspace, 20))).exit_code == 127
    with pytest.raises(SandboxError, match="did not start"):
        await Bubblewrap(LIMITS, as_root=False).run(Command(["true"], workspace, 20, readable=[workspace / "gone"]))


@pytest.fixture
def namespaces_forbidden(tmp_path, monkeypatch):
    (tmp_path / "bwrap").write_text("#!/bin/sh\necho 'bwrap: No permissions to create new namespace' >&2; exit 1")
    (tmp_path / "bwrap").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root")
async def test_the_fallback_is_announced_with_its_reason(namespaces_forbidden):
    said = []
    assert (await choose_sandbox(SandboxSettings(), said.append)).name == "landlock"
    assert "sandbox: landlock" in said[0] and "No permissions" in said[0]


async def test_unconfined_takes_an_explicit_setting(namespaces_forbidden, monkeypatch, workspace):
    monkeypatch.setattr("os.geteuid", lambda: 1000)
    with pytest.raises(SandboxError, match="no sandbox works here"):
        await choose_sandbox(SandboxSettings(), print)
    sandbox = await choose_sandbox(SandboxSettings(kind="unconfined"), print)
    assert (await sandbox.run(Command(["pwd"], workspace, 20))).stdout.strip() == str(workspace)


async def test_a_command_cannot_lock_the_next_one_out_of_the_workspace(run):
    await run("chmod 000 .")
    assert (await run("touch a && ls")).stdout == "a\n"


async def test_what_ordinary_programs_expect_is_there(run, request):
    outcome = await run("cat /dev/stdin >/dev/stdout; echo b >/dev/stderr", stdin=b"a")
    assert (outcome.stdout, outcome.stderr) == ("a", "b\n")
    assert (await run("import getpass; print(getpass.getuser())", python=True)).stdout == "agent\n"
    if "bubblewrap" in request.node.name:
        assert (await run("whoami; getent hosts 127.0.0.1")).stdout.split()[:3] == ["agent", "127.0.0.1", "localhost"]


@pytest.mark.parametrize("workdir", ["/app", "/usr/src/app"])
async def test_fixed_paths(run, request, workspace, workdir):
    with scratch_folder() as given, scratch_folder() as logs:
        given.chmod(0o755)
        (given / "a").write_text("a")
        mounts = [Mount(given, "/given"), Mount(logs, "/logs/verifier", writable=True)]
        running = run("pwd > p; cp /given/a /logs/verifier; touch /given/b /usr/b", workdir=workdir, mounts=mounts)
        if "landlock" in request.node.name:
            with pytest.raises(SandboxError, match=f"landlock sandbox cannot put a folder at {workdir}, /given"):
                await running
            return
        assert (await running).stderr.count("Read-only") == 2
        assert ((workspace / "p").read_text(), (logs / "a").read_text()) == (f"{workdir}\n", "a")


@pytest.mark.parametrize("target", ["/", "/usr", "/proc/x", "relative", "/workspace/inner", "/a/../usr"])
async def test_a_path_that_cannot_be_fixed_is_refused(sandbox, workspace, target):
    with pytest.raises(SandboxError, match=r"would hide|not an absolute path"):
        await sandbox.run(Command(["true"], workspace, 20, mounts=[Mount(workspace, target)]))


async def test_a_fitted_sandbox_adds_to_each_command(sandbox, workspace):
    fitted = SandboxWithDefaults(sandbox, env={"A": "fitted", "B": "fitted"}, workdir="/app")
    outcome = await fitted.run(Command(["sh", "-c", "echo $A $B $PWD"], workspace, 20, env={"B": "own"}))
    assert outcome.stdout == "fitted own /app\n"


HOLD = "import ctypes, os, tempfile, time\nheld = [{} for _ in range({})]\n"
HOLD += "for file in held: os.write(file, bytes(3 << 20))\ntime.sleep(60)"


@pytest.mark.parametrize(
    ("script", "limit"),
    [
        ("for i in 1 2 3 4; do head -c 3M /dev/zero > $i; done; sleep 60", "disk"),
        ("mkdir d; cd d; touch $(seq 400); chmod 0 .; sleep 60", "disk"),
        (f"python -c '{HOLD.format('os.open(os.curdir, os.O_TMPFILE | os.O_RDWR)', 4)}'", "disk"),
        (f"python -c '{HOLD.format('ctypes.CDLL(None).memfd_create(bytes(), 0)', 70)}'", "memory"),
        ("head -c 3M /dev/zero > a; for i in 1 2 3 4; do ln a $i; done; ln -s /usr u", None),
    ],
    ids=["bytes", "paths", "unlinked", "memfd", "links"],
)
async def test_files_are_bounded_together(run, script, limit):
    assert (await run(script)).exceeded == limit


async def test_short_commands_cannot_fill_the_disk_between_them(run, workspace):
    outcomes = [await run(f"head -c 3M /dev/zero > {number}") for number in range(6)]
    assert [outcome.exceeded for outcome in outcomes] == [None] * 3 + ["disk"] * 3
    assert len(list(workspace.iterdir())) == 4


async def test_space_cannot_be_reserved_faster_than_it_is_written(run, workspace):
    await run("touch a; fallocate --keep-size --length 20M a; fallocate --posix --length 1M b")
    assert ((workspace / "a").stat().st_blocks, (workspace / "b").stat().st_size) == (0, 1 << 20)


async def test_room_for_what_is_mapped_and_not_used(run):
    script = "import mmap; mmap.mmap(-1, 300 << 20, mmap.MAP_PRIVATE)"
    assert [(await run(script, python=True, mapped_mb=room)).exit_code for room in (0, 300)] == [1, 0]


async def test_a_bubblewrap_that_cannot_bound_a_tmpfs_works_and_counts_temporary_files(
    workspace, tmp_path, monkeypatch
):
    old = tmp_path / "bwrap"
    old.write_text(
        f'#!/bin/sh\ncase "$*" in --help | *" --size "*) exit 1 ;; esac\nexec {shutil.which("bwrap")} "$@"\n'
    )
    old.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    sandbox = await choose_sandbox(LIMITS.model_copy(update={"kind": "bubblewrap"}), print)

    def run(script):
        return sandbox.run(Command(["bash", "-c", script], workspace, 20))

    assert (await run("echo a > /tmp/a; echo b > /dev/shm/b; cat /tmp/a /dev/shm/b")).stdout == "a\nb\n"
    assert (await run("cat /tmp/a")).exit_code == 1
    assert (await run("for n in 1 2 3 4; do head -c 3M /dev/zero > /tmp/$n; done")).exceeded == "disk"


def test_running_out_of_descriptors_is_not_the_policys_excess(workspace, monkeypatch):
    def refuse(_):
        raise OSError(errno.EMFILE, "Too many open files")

    with monkeypatch.context() as patch, pytest.raises(SandboxError, match="Too many open files"):
        patch.setattr("rolltap.sandbox.usage.os.scandir", refuse)
        Meter([workspace], LIMITS, mapped_mb=0).overfull()
