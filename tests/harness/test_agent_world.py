"""What a sandboxed agent is given: its project, its ids, its preloaded libraries, and word of what was refused."""

import asyncio
import gc
import json
import os
import py_compile
import shutil
import socket
import subprocess
import sys
import sysconfig
import tomllib
from pathlib import Path

import psutil
import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer
from tokenizers import Tokenizer

import scripted
from rolltap.core.errors import RolltapError
from rolltap.core.settings import validated
from rolltap.gateway.tokens.model_files import read_model_files
from rolltap.harness.agents.base import AgentSettings, Assignment
from rolltap.harness.agents.choose import choose_agent
from rolltap.harness.gateway_client import Endpoint
from rolltap.harness.rollout import require_hidden
from rolltap.sandbox import forking
from rolltap.sandbox.backends.bubblewrap import Bubblewrap
from rolltap.sandbox.backends.landlock import Landlock
from rolltap.sandbox.backends.unconfined import Unconfined
from rolltap.sandbox.base import SandboxSettings
from rolltap.sandbox.paths import scratch_folder
from rolltap.traces.rewards import reward
from rolltap.traces.store.reader import TraceReader
from scripted import until

SECRET = "sk-shop-51f2e7c09ab4"
LIMITS = SandboxSettings(memory_mb=200, processes=20)


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


@pytest.fixture
def project(tmp_path):
    (tmp_path / "project").mkdir()
    return tmp_path / "project"


@pytest.fixture
def workspace():
    with scratch_folder() as folder:
        yield folder


@pytest.fixture
def agent_of(project):
    def agent_of(*command, private=(), **keys):
        return choose_agent(validated(AgentSettings, {"command": command, **keys}, "agent", project), private)

    return agent_of


@pytest.fixture
def run_episode(sandbox, workspace):
    def run_episode(agent, sandbox=sandbox, instruction="Do it.", episode_id="e1", task_id="t1"):
        endpoint = Endpoint(None, episode_id, "http://unused.invalid/e/e/v1", "key")
        return agent.run(Assignment(instruction, None, 60, workspace, endpoint, sandbox, task_id=task_id))

    return run_episode


@pytest.fixture(params=["root", "user namespace", "landlock"])
def confining(request, tmp_path, monkeypatch):
    if os.geteuid() != 0 and request.param != "user namespace":
        pytest.skip("needs root")
    if os.geteuid() == 0 and request.param == "user namespace":  # as for any other user, the loader is another's
        loader = shutil.copy(forking._loader()[0], tmp_path)
        os.chown(loader, 1, 1)
        monkeypatch.setattr(forking, "_loader", lambda: [loader])
    return Landlock(LIMITS) if request.param == "landlock" else Bubblewrap(LIMITS, as_root=request.param == "root")


@pytest.fixture
def environment(tmp_path):
    """A virtual environment: its Python, and the folder for its libraries."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv"], check=True)
    libraries = sysconfig.get_path("purelib", vars={"base": tmp_path / "venv"})
    return str(tmp_path / "venv/bin/python"), Path(libraries)


@pytest.fixture
def closed_port():
    """A port on which the host listens, and which no sandbox is given."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        yield server.getsockname()[1]


# The project


async def test_a_project_is_read_and_what_lies_beside_it_is_not(project, workspace, agent_of, run_episode, confining):
    script = """
from pathlib import Path
import tools
from shop import orders
HERE = Path(__file__).parent
name = "system"
print(tools.NAME, orders.first(), (HERE / "prompts" / f"{name}.txt").read_text(), open("style.md").read())
print({"data": 1}["data"], ["tasks.jsonl", "reward.py", ".env", ".git", "runs", "__pycache__", "alias.txt"] and "")
"""
    shown = {
        "agent.py": script,
        "tools.py": "NAME = 'tools'",
        "shop/__init__.py": "",
        "shop/orders.py": "import pathlib\ndef first(): return pathlib.Path(__file__).with_name('o.csv').read_text()",
        "shop/o.csv": "order",
        "prompts/system.txt": "system",
        "style.md": "style",
    }
    hidden = ["tasks.jsonl", "reward.py", ".env", ".git/config", "runs/old/report.json", "shop/reward.py"]
    hidden += ["make_tasks.py", "data/answers.json", "prompts/heldout.jsonl"]
    write(project, shown | dict.fromkeys(hidden, "ANSWER = 'hunter2'"))
    py_compile.compile(project / "shop/reward.py")
    (project / "alias.txt").symlink_to("tasks.jsonl")
    (project / "tools.py").chmod(0o600)
    private = [project / name for name in ("tasks.jsonl", "reward.py", "shop/reward.py", "runs")]

    agent = agent_of("python", "agent.py", private=private)
    require_hidden(private, agent)
    ending = await run_episode(agent, confining)
    assert ending.answer.split() == ["tools", "order", "system", "style", "1"], ending.detail
    assert list(workspace.iterdir()) == []
    [copy] = [path for path in agent.readable if path.name == "copy"]
    assert not any(b"hunter2" in path.read_bytes() for path in copy.rglob("*") if path.is_file())
    assert [path for path in agent.readable if path.is_relative_to(project)] == [project / "agent.py"]


@pytest.mark.parametrize("layout", ["beside", "src", "editable"])
async def test_python_dash_m(project, tmp_path, environment, agent_of, run_episode, layout):
    python, libraries = environment
    root = {"beside": project, "src": project / "src", "editable": tmp_path / "elsewhere"}[layout]
    main = "import sys\nfrom .words import WORD\nprint(WORD, __name__, sys.argv[1:])"
    write(root, {"shop/__init__.py": "", "shop/__main__.py": main, "shop/words.py": "WORD = 'found'"})
    if layout == "editable":
        (libraries / "shop.pth").write_text(str(root))
    agent = agent_of(python, "-u", "-m", "shop", "a")
    for ending in [await run_episode(agent), await run_episode(agent, Unconfined(LIMITS))]:
        assert ending.answer == "found __main__ ['a']", ending.detail


async def test_a_readable_folder_is_still_found_beside_the_script(project, agent_of, run_episode):
    script = "import os\nprint(open(os.path.join(os.path.dirname(__file__), os.environ['WHERE'])).read())"
    write(project, {"agent.py": script, "tables/a.csv": "row"})
    ending = await run_episode(agent_of("python", "agent.py", readable=["tables"], env={"WHERE": "tables/a.csv"}))
    assert ending.answer == "row", ending.detail


async def test_an_argument_means_the_tasks_file_and_the_script_means_the_users(
    project, workspace, agent_of, run_episode
):
    script = f"import os, sys; print(open(sys.argv[1]).read(), os.path.exists({str(project / 'solution.py')!r}))"
    write(project, {"main.py": script, "solution.py": "host"})
    agent = agent_of("python", "main.py", "solution.py")
    assert (await run_episode(agent)).answer == "host True"
    write(workspace, {"main.py": "print('the task is not the agent')", "solution.py": "task"})
    assert (await run_episode(agent)).answer == "task False"


# Ids, text and secrets


async def test_ids_and_instructions_stay_text(agent_of, run_episode):
    odd = 'it\'s "$HOME" `id` C:\\new {home} {episode_id} é😀\n'
    source = """
import json, os, sys
files = [open(os.path.expanduser(name)).read() for name in ("~/a.json", "~/a.toml")]
print(json.dumps([sys.argv[1:], os.environ["ROLLTAP_EPISODE_ID"], os.environ["INLINE"], *files]))
"""
    files = {"a.json": '{"task": "{task_id}", "do": "{instruction}"}', "a.toml": 'task = "{task_id}"'}
    agent = agent_of("python", "-c", source, "{episode_id}/{task_id}", files=files, env={"INLINE": '["{task_id}"]'})
    arguments, episode_id, inline, as_json, as_toml = json.loads(
        (await run_episode(agent, task_id=odd, instruction=odd)).answer
    )
    assert (arguments, episode_id, json.loads(inline)) == ([f"e1/{odd}"], "e1", [odd])
    assert (json.loads(as_json), tomllib.loads(as_toml)) == ({"task": odd, "do": odd}, {"task": odd})


@pytest.mark.parametrize(
    ("command", "keys", "message"),
    [
        (["sh", "-c", 'agent "{instruction}"'], {}, "after -c, {instruction} would be run as code"),
        (["true"], {"files": {"a.yaml": "task: {task_id}"}}, 'in a.yaml, write "{task_id}" in double quotes'),
        (["true"], {"secrets": ["NO_SUCH_KEY"]}, "agent.secrets: the environment variable NO_SUCH_KEY is not set"),
        (["true"], {"secrets": ["OPENAI_API_KEY"]}, "rolltap sets OPENAI_API_KEY"),
        (["true"], {"secrets": ["KEY=value"]}, "secrets.0"),
        (["python", "-m", "no_such_package"], {}, "no module 'no_such_package'"),
    ],
)
def test_bad_settings_are_named_at_the_start(agent_of, command, keys, message):
    with pytest.raises(RolltapError, match=message):
        agent_of(*command, **keys)


async def test_no_piece_of_a_secret_survives_shortening(agent_of, run_episode, monkeypatch):
    monkeypatch.setenv("SHOP_KEY", SECRET)
    source = "import os, sys; key = os.environ['SHOP_KEY']; print(key); sys.exit(key + 'x' * 590)"
    ending = await run_episode(agent_of("python", "-c", source, secrets=["SHOP_KEY"]))
    assert (ending.answer, SECRET[-6:] in ending.detail) == ("[secret:SHOP_KEY]", False)

    source = "import os; print('x' * 1015 + os.environ['SHOP_KEY'] * 9)"
    small = Bubblewrap(SandboxSettings(output_kb=1), as_root=False)
    ending = await run_episode(agent_of("python", "-c", source, secrets=["SHOP_KEY"]), small)
    assert ending.answer.endswith("x[secret:SHOP_KEY]")


# Refused connections


async def test_a_crash_at_the_agents_own_address_is_an_error(agent_of, run_episode, confining, closed_port):
    source = f"import urllib.request; urllib.request.urlopen('http://127.0.0.1:{closed_port}/orders')"
    ending = await run_episode(agent_of("python", "-c", source), confining)
    assert ending.status == "error" and f"add {closed_port} to sandbox.ports" in ending.detail


async def test_another_programs_error_is_understood(agent_of, run_episode, closed_port):
    source = f"echo 'Error: connect ECONNREFUSED 127.0.0.1:{closed_port}' >&2; exit 1"
    ending = await run_episode(agent_of("sh", "-c", source))
    assert ending.status == "error" and f"add {closed_port} to sandbox.ports" in ending.detail


@pytest.mark.parametrize(("then", "status"), [("print('finished')", "done"), ("int('ConnectionError: x')", "crashed")])
async def test_a_refusal_that_was_caught_is_told_once_and_excuses_nothing(agent_of, run_episode, capsys, then, status):
    with socket.create_server(("127.0.0.2", 0)) as server:
        address = server.getsockname()
        agent = agent_of("python", "-c", f"import socket; socket.socket().connect_ex({address}); {then}")
        endings = [await run_episode(agent), await run_episode(agent)]
    advice = f'add "127.0.0.2:{address[1]}" to sandbox.hosts'
    assert [(ending.status, advice in ending.detail) for ending in endings] == [(status, True)] * 2
    assert capsys.readouterr().err.count(advice) == 1


async def test_an_address_that_the_policy_chose_excuses_no_crash(agent_of, run_episode, closed_port):
    agent = agent_of("python", "-c", "import urllib.request; urllib.request.urlopen(input())")
    ending = await run_episode(agent, instruction=f"http://127.0.0.1:{closed_port}/")
    assert ending.status == "crashed" and "sandbox.ports" in ending.detail


async def test_the_agents_own_server_is_no_refusal(agent_of, run_episode, closed_port):
    address = ("127.0.0.1", closed_port)
    source = f"import socket; own = socket.create_server({address}); socket.create_connection({address})"
    ending = await run_episode(agent_of("python", "-c", source))
    assert (ending.status, ending.detail) == ("done", None)


# Preloading

STATE = """
import json, os, random, resource, socket, sys
import framework
status = dict(line.split(":\\t", 1) for line in open("/proc/self/status") if ":\\t" in line)
def fails(act):
    try: act()
    except OSError: return True
    return False
framework.SEEN.append(os.environ["ROLLTAP_EPISODE_ID"])
open("out.txt", "w").write("kept")
print(json.dumps({
    "import": framework.TOKEN,
    "random": random.random(),
    "seen": framework.SEEN,
    "same": [
        [status[name] for name in ("CapEff", "CapPrm", "CapAmb", "NoNewPrivs", "Seccomp", "Groups")],
        [resource.getrlimit(kind) for kind in (resource.RLIMIT_DATA, resource.RLIMIT_NPROC, resource.RLIMIT_FSIZE)],
        sum(not fails(lambda: os.fstat(number)) for number in range(99)),
        os.getuid() == os.stat(".").st_uid, os.getuid() == 0,
        sys.stdin.read(), sys.argv, sys.path, sys.executable, sorted(os.environ),
    ],
    "refused": [
        fails(lambda: open(os.environ["HOST_FILE"])),
        fails(lambda: socket.create_connection(("127.0.0.1", int(os.environ["HOST_PORT"])))),
        fails(lambda: os.kill(int(os.environ["HOST_PID"]), 0)),
        fails(lambda: socket.create_connection(("127.0.0.1", int(os.environ["OPENAI_BASE_URL"][17:-3])))),
    ],
}))
"""


@pytest.fixture
def python(environment):
    python, libraries = environment
    write(libraries, {"framework.py": "import os, random\nTOKEN = os.urandom(8).hex()\nSEEN = []"})
    return python


async def test_a_fork_imports_nothing_again_and_is_confined_as_a_new_process_is(
    project, workspace, python, agent_of, run_episode, confining, closed_port
):
    write(project, {"host.txt": "hidden"})
    env = {"HOST_FILE": str(project / "host.txt"), "HOST_PORT": str(closed_port), "HOST_PID": str(os.getpid())}
    new = json.loads((await run_episode(agent_of(python, "-c", STATE, env=env, preload=False), confining)).answer)
    agent = agent_of(python, "-c", STATE, env=env)
    first, second = [json.loads((await run_episode(agent, confining, episode_id=name)).answer) for name in ("e1", "e2")]

    assert first["import"] == second["import"]
    assert first["random"] != second["random"]
    assert (first["seen"], second["seen"]) == (["e1"], ["e2"])
    assert first["same"] == new["same"]
    assert first["refused"] == new["refused"] == [True, True, True, False]
    assert (workspace / "out.txt").read_text() == "kept"


@pytest.mark.parametrize(
    ("source", "detail"),
    [
        ("raise SystemExit(3)", "exited with status 3"),
        ("bytearray(10**9)", "MemoryError"),
        ("for _ in range(30): os.fork() or time.sleep(60)\ntime.sleep(60)", "limit on processes"),
        ("os.fork(); os.fork(); held = b'x' * 10**8; time.sleep(60)", "limit on memory"),
    ],
)
async def test_a_fork_ends_as_a_new_process_would(python, agent_of, run_episode, confining, source, detail):
    ending = await run_episode(agent_of(python, "-c", f"import framework, os, time\n{source}"), confining)
    assert ending.status == "crashed" and detail in ending.detail


async def test_nothing_of_a_fork_outlasts_its_episode_nor_the_server_its_agent(
    workspace, python, agent_of, run_episode, confining
):
    def servers():
        running = psutil.process_iter(["cmdline"])
        return [process for process in running if python.removesuffix("/bin/python") in str(process.info["cmdline"])]

    source = "import framework, os, time\nif not os.fork(): os.setsid(); open('up', 'w')\ntime.sleep(60)"
    running = asyncio.ensure_future(run_episode(agent_of(python, "-c", source), confining))
    await until((workspace / "up").exists)
    assert len(servers()) >= 4  # the server, the fork's parent, the fork and its child
    running.cancel()
    await asyncio.wait([running])
    del running
    await until(lambda: gc.collect() >= 0 and not servers())


@pytest.mark.parametrize(
    ("library", "reason"),
    [
        ("VALUE = os.environ['ROLLTAP_EPISODE_ID']", "ROLLTAP_EPISODE_ID is read as they are imported"),
        ("VALUE = 'e1'; threading.Thread(target=time.sleep, args=[60], daemon=True).start()", "starts a thread"),
        ("VALUE = open(KEYS).read() if os.path.exists(KEYS) else 'e1'", "the sandbox hides"),
        ("VALUE = 'e1'; os.makedirs(KEYS + '.cache')", "keys.cache"),
    ],
)
async def test_a_library_that_cannot_be_shared_is_imported_anew(
    project, environment, agent_of, run_episode, capsys, library, reason
):
    python, libraries = environment
    write(project, {"keys": "hunter2"})
    folder = project if "exists" in library else Path("/tmp")
    write(libraries, {"framework.py": f"import os, threading, time\nKEYS = {str(folder / 'keys')!r}\n{library}"})
    ending = await run_episode(agent_of(python, "-c", "import framework; print(framework.VALUE)"))
    assert ending.answer == "e1", ending.detail
    await until(lambda: reason in capsys.readouterr().err)


async def test_a_variable_that_the_agent_sets_first_is_seen_by_the_import(environment, agent_of, run_episode):
    python, libraries = environment
    write(libraries, {"framework.py": "import os\nMODE = os.environ.get('MODE')"})
    source = "import os\nos.environ['MODE'] = 'quiet'\nimport framework\nprint(framework.MODE)"
    assert (await run_episode(agent_of(python, "-c", source))).answer == "quiet"


# A whole run

SHOP_AGENT = """
import os, sys, urllib.request
from openai import OpenAI

key = os.environ["SHOP_KEY"]
def get(port):
    request = urllib.request.Request(f"http://127.0.0.1:{port}/", headers={"Authorization": key})
    try:
        return urllib.request.urlopen(request).read().decode()
    except OSError:
        return "refused"

OpenAI().chat.completions.create(model="any", messages=[{"role": "user", "content": f"My key is {key}."}])
with open("notes.txt", "w") as notes:
    notes.write(key)
print(key, file=sys.stderr)
print(get(os.environ["SHOP"]), get(os.environ["OTHER"]), key)
"""
SHOP_CONFIG = """
model.name = "{model}"
engine.kind = "{engine}:open_engine"
tasks = {{source = "tasks.jsonl", reward = "reward.py:reward"}}
rollout = {{tasks_per_step = 1, group_size = 2}}
sandbox.ports = [{shop}]
[agent]
command = ["python", "agent.py"]
secrets = ["SHOP_KEY"]
env = {{SHOP = "{shop}", OTHER = "{other}"}}
"""


async def test_an_agent_reaches_its_named_port_and_no_other_and_its_secret_is_in_no_file(cli, tmp_path, monkeypatch):
    monkeypatch.setenv("SHOP_KEY", SECRET)
    requests = []

    async def serve(request):
        requests.append((request.url.port, request.headers["Authorization"]))
        return web.Response(text="shipped")

    async with RawTestServer(serve) as shop, RawTestServer(serve) as other:
        shop_port, other_port = shop.port, other.port
        files = {
            "agent.py": SHOP_AGENT,
            "tasks.jsonl": json.dumps({"instruction": "Where is my order?", "split": "train"}),
            "reward.py": "def reward(attempt):\n    return attempt.answer.startswith('shipped refused')",
            "shop.toml": SHOP_CONFIG.format(
                model=scripted.MODEL, engine=scripted.__file__, shop=shop_port, other=other_port
            ),
        }
        write(tmp_path, files)
        result = await asyncio.to_thread(cli, "rollout", "shop.toml")

    run = tmp_path / "runs/shop-rollout"
    traces = list(TraceReader(run / "traces"))
    assert requests == [(shop_port, SECRET)] * 2
    assert [(trace.episode.status, reward(trace)) for trace in traces] == [("done", 1)] * 2
    assert result.stderr.count(f"add {other_port} to sandbox.ports") == 1
    assert "anew in each episode" not in result.stderr

    # Parquet is compressed and prompts are kept as ids, so the bytes of the files would not be proof enough.
    call = traces[0].calls[0]
    assert call.messages[-1].content == "My key is [secret:SHOP_KEY]."
    tokenizer = Tokenizer.from_str(read_model_files(scripted.MODEL).tokenizer)
    assert SECRET not in tokenizer.decode(list(call.prompt_ids)) + repr(traces) + result.stdout + result.stderr
    assert not any(SECRET.encode() in path.read_bytes() for path in run.rglob("*") if path.is_file())
