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
from rolltap.traces.rewards import reward
from rolltap.traces.store.reader import TraceReader
from scripted import MODEL, running, until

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


async def test_an_interrupted_command_with_calls_in_flight_gets_one_true_line_and_no_score(rig, start):
    rig.engine.default = [asyncio.Event()]
    source = "import threading\nfor n in range(12): threading.Thread(target=call, args=[str(n)]).start()"
    process = await start(rig.url, "--task", "a", "--reward", "0", *python(source))
    await until(lambda: rig.engine.running == 12)
    process.terminate()
    _, _, err = await finish(process)
    trace = only_trace(rig.folder)
    assert (trace.episode.status, len(trace.calls), trace.scores) == ("crashed", 12, ())
    assert "recorded 12 calls" in err and "it was interrupted" in err and "no model call" not in err


async def test_a_reward_function_scores_what_the_command_printed_for_its_row(rig, start, tmp_path):
    (tmp_path / "tasks.jsonl").write_text(json.dumps({"id": "t1", "instruction": "Say ok.", "worth": 0.25}))
    (tmp_path / "reward.py").write_text(
        "def score(attempt):\n"
        "    print('thinking')\n"
        "    assert attempt.turns[0].messages[0].content == attempt.instruction == 'Say ok.'\n"
        "    return attempt.data['worth'] * (attempt.answer == f'ok t1 {attempt.episode_id}')\n"
    )
    source = "print(call(sys.argv[1]), sys.argv[2], os.environ['ROLLTAP_EPISODE_ID'])"
    flags = "--task", "t1", "--tasks", "tasks.jsonl", "--reward", "reward.py:score"
    code, out, err = await finish(await start(rig.url, *flags, *python(source), "{instruction}", "{task_id}"))
    trace = only_trace(rig.folder)
    assert (code, out) == (0, f"ok t1 {trace.episode.episode_id}\n")
    assert (trace.episode.task_id, reward(trace), trace.attempt.answer) == ("t1", 0.25, out.strip())
    assert "recorded 1 call, with reward 0.25" in err


async def test_a_rows_expected_answer_scores_it_and_a_held_out_row_is_marked(rig, start, tmp_path):
    row = {"id": "t1", "instruction": "Say ok.", "expected_answer": "ok", "split": "heldout"}
    (tmp_path / "tasks.jsonl").write_text(json.dumps(row))
    await finish(await start(rig.url, "--task", "t1", "--tasks", "tasks.jsonl", *python("print(call())")))
    trace = only_trace(rig.folder)
    assert (reward(trace), json.loads(trace.episode.metadata)["phase"]) == (1, "heldout")


async def test_a_broken_reward_function_leaves_no_score_and_all_of_the_output(rig, start, tmp_path):
    (tmp_path / "reward.py").write_text("def score(attempt):\n    raise KeyError(len(attempt.answer))\n")
    flags = "--task", "t1", "--reward", "reward.py:score"
    code, out, err = await finish(await start(rig.url, *flags, *python("print(call() * 500_000)")))
    assert (code, len(out), reward(only_trace(rig.folder))) == (0, 1_000_001, None)
    assert "has no score: the reward function raised KeyError: 1000000" in err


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
        (["--route", "user", "true"], "--route needs --model"),
        (["--reward", "1", "true"], "--reward needs --task"),
        (["--task", "a", "--reward", "missing.py:score", "true"], "--reward: cannot load missing.py"),
        (["--task", "a", "--instruction", "b", "sh", "-c", "echo {instruction}"], "as code"),
        (["--task", "a", "echo", "{instruction}"], "Give --instruction"),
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


async def test_with_a_model_embeddings_go_where_the_environment_sent_them(tmp_path):
    keys = []

    async def embed(request):
        keys.append(request.headers["Authorization"])
        return web.json_response({"data": [{"index": 0, "embedding": [0.5]}]})

    source = """
import openai
client = openai.OpenAI()
print(client.embeddings.create(model="small", input="text").data[0].embedding)
client.chat.completions.create(model="user", messages=[{"role": "user", "content": "hi"}])
call(os.environ["SHOP_KEY"])
"""
    app = web.Application()
    app.router.add_post("/embeddings", embed)
    flags = "--model", MODEL, "--engine-kind", f"{scripted.__file__}:open_engine", "--traces", str(tmp_path)
    async with TestServer(app) as server:
        own = {
            "OPENAI_BASE_URL": str(server.make_url("")),
            "OPENAI_API_KEY": "the-users-key",
            "SHOP_KEY": "open-sesame",
        }
        process = await asyncio.create_subprocess_exec(
            *(*ROLLTAP, "run", *flags, "--route", "user,temperature=0", "--secret", "SHOP_KEY", *python(source)),
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.PIPE,
            env=os.environ | own,
        )
        code, out, err = await finish(process)
    assert (code, out, keys) == (0, "[0.5]\n", ["Bearer the-users-key"]), err
    routed, asked = only_trace(tmp_path).calls
    assert (routed.route, routed.sampling.temperature, asked.messages[0].content) == ("user", 0, "[secret:SHOP_KEY]")
