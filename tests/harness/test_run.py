"""`rolltap run`, as a process."""

import asyncio
import json
import os
import pty
import shlex
import signal
import socket
import sys
from pathlib import Path

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

import scripted
from processes import ROLLTAP
from rolltap.traces.reader import TraceReader
from scripted import MODEL, running

KEY = "the-admin-key"
CALL = """
import json, os, signal, sys, time, urllib.request
def call(text="hi"):
    body = json.dumps({"messages": [{"role": "user", "content": text}], "temperature": 0.3}).encode()
    headers = {"Authorization": "Bearer " + os.environ["OPENAI_API_KEY"]}
    request = urllib.request.Request(os.environ["OPENAI_BASE_URL"] + "/chat/completions", body, headers)
    return json.load(urllib.request.urlopen(request))["choices"][0]["message"]["content"]
"""


def python(source):
    return "--", sys.executable, "-c", CALL + source


@pytest.fixture
async def rig(codec_for, tmp_path):
    async with running(codec_for("smollm2"), tmp_path / "traces", admin_key=KEY) as rig:
        yield rig


@pytest.fixture
def start(tmp_path):
    async def start(url, *arguments, before=(), stdin=asyncio.subprocess.PIPE, **env):
        return await asyncio.create_subprocess_exec(
            *(*before, *ROLLTAP, "run", "--gateway", url, *arguments),
            stdin=stdin,
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.PIPE,
            env=os.environ | {"ROLLTAP_ADMIN_KEY": KEY, "XDG_CACHE_HOME": str(tmp_path)} | env,
            cwd=tmp_path,
            start_new_session=True,
        )

    return start


async def finish(process, stdin=None):
    out, err = await asyncio.wait_for(process.communicate(stdin), 120)
    return process.returncode, out.decode(), err.decode()


def only_trace(folder):
    reader = TraceReader(folder)
    [trace] = reader.read(reader.episode_ids())
    return trace


async def test_a_command_is_one_episode_and_keeps_its_streams_and_status(rig, start):
    source = "print(call(input()), call('other'), sys.argv[1:]); print('mine', file=sys.stderr); sys.exit(7)"
    code, out, err = await finish(await start(rig.url, *python(source), "--model", "a-secret"), b"typed\n")
    trace = only_trace(rig.folder)
    assert (code, out) == (7, "ok ok ['--model', 'a-secret']\n")
    assert err.startswith("mine\nrecorded 2 calls. To look: rolltap traces show ")
    assert err.endswith(f" {trace.episode.episode_id}\n")
    assert [call.messages[0].content for call in trace.calls] == ["typed", "other"]
    assert (trace.episode.status, trace.calls[0].sampling.temperature) == ("crashed", 0.3)
    assert "a-secret" not in repr(trace)


async def test_a_preset_is_set_up_apart_from_the_users_files_and_keys(rig, start):
    source = "call(); print(json.dumps([dict(os.environ), open(os.environ['OPENCODE_CONFIG']).read()]))"
    keys = dict.fromkeys(["OPENAI_API_KEY", "ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN", "GOOGLE_API_KEY"], "real-key")
    code, out, _ = await finish(await start(rig.url + "/v1/", "--preset", "opencode", *python(source), **keys))
    env, config = json.loads(out)
    episode = only_trace(rig.folder).episode
    assert (code, episode.status, env["HOME"]) == (0, "done", os.environ["HOME"])
    assert f"{rig.url}/e/{episode.episode_id}/v1" in config
    assert episode.side_calls
    assert not {"real-key", KEY} & set(env.values())
    assert not Path(env["OPENCODE_CONFIG"]).exists()


async def test_a_command_that_makes_no_call_is_told_so(rig, start):
    code, _, err = await finish(await start(rig.url, "true"))
    assert (code, only_trace(rig.folder).episode.status) == (0, "error")
    assert "made no model call" in err


@pytest.mark.parametrize(("handler", "status"), [("lambda *_: sys.exit(5)", 5), ("signal.SIG_DFL", None)])
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
async def test_a_signal_reaches_the_command_and_the_episode_still_ends(rig, start, number, handler, status):
    source = f"signal.signal({number}, {handler}); print(call(), flush=True); time.sleep(100)"
    process = await start(rig.url, *python(source))
    await process.stdout.readline()
    process.send_signal(number)
    assert (await finish(process))[0] == (status or 128 + number)
    assert only_trace(rig.folder).episode.status == "crashed"


async def test_ctrl_c_at_a_terminal_reaches_the_command_once(rig, start):
    source = """
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
print(call(), flush=True)
print(signal.sigwaitinfo([signal.SIGINT]).si_pid, signal.sigtimedwait([signal.SIGINT], 1))
"""
    take_terminal = (
        "import fcntl, os, sys, termios; fcntl.ioctl(0, termios.TIOCSCTTY); os.execv(sys.argv[1], sys.argv[1:])"
    )
    keyboard, terminal = pty.openpty()
    try:
        process = await start(rig.url, *python(source), before=(sys.executable, "-c", take_terminal), stdin=terminal)
        await process.stdout.readline()
        os.write(keyboard, b"\x03")
        assert (await finish(process))[:2] == (0, "0 None\n")
    finally:
        os.close(keyboard)
        os.close(terminal)


async def test_without_a_gateway_the_command_does_not_start(rig, start):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        code, out, err = await finish(await start(f"http://127.0.0.1:{closed.getsockname()[1]}", "echo", "ran"))
    assert (code, out, "Start one with `rolltap serve`" in err) == (1, "", True)

    async with TestServer(web.Application()) as other:
        code, out, err = await finish(await start(str(other.make_url("")), "echo", "ran"))
    assert (code, out, "is not a gateway" in err) == (1, "", True)

    code, out, err = await finish(await start(rig.url, "echo", "ran", ROLLTAP_ADMIN_KEY=""))
    assert (code, out, "ROLLTAP_ADMIN_KEY" in err) == (1, "", True)


async def test_a_gateway_that_goes_away_leaves_the_commands_status(codec_for, start, tmp_path):
    async with running(codec_for("smollm2"), tmp_path / "traces", admin_key=KEY) as rig:
        process = await start(rig.url, *python("print(call(), flush=True); input(); sys.exit(4)"))
        await process.stdout.readline()
    code, _, err = await finish(process, b"\n")
    assert (code, "is left open" in err) == (4, True)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--model", "m", "true"], "Give one of the two"),
        (["--context-window", "9", "true"], "--context-window needs --model"),
        (["--preset", "claude", "true"], "There are: codex"),
        (["no-such-program"], "there is no program"),
    ],
)
async def test_a_mistake_is_one_line_and_opens_no_episode(rig, start, arguments, message):
    code, _, err = await finish(await start(rig.url, *arguments))
    assert (code, message in err, err.count("\n")) == (1, True, 1)
    assert not TraceReader(rig.folder).episode_ids()


def test_with_a_model_it_starts_its_own_gateway_and_says_how_to_look(cli):
    engine = f"{scripted.__file__}:open_engine"
    result = cli("run", "--model", MODEL, "--engine-kind", engine, "--traces", "my traces", *python("print(call())"))
    assert result.stdout == "A reply of several tokens, to stream.\n"
    _, *show = shlex.split(result.stderr.partition("To look: ")[2])
    assert "A reply of several tokens" in cli(*show).stdout
