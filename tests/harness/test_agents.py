"""Real agents, unmodified, through their presets. With `-s` this prints what docs/results.md reports of them."""

import json
import re
from collections import defaultdict

import aiohttp
import pytest

from rolltap.harness.agents.base import AgentSettings, Assignment
from rolltap.harness.agents.command import CommandAgent
from rolltap.harness.agents.presets import presets
from rolltap.harness.agents.programs import find_program, locate
from rolltap.harness.gateway_client import GatewayClient
from rolltap.sandbox.base import Command, SandboxError, SandboxSettings
from rolltap.sandbox.choose import choose_sandbox
from rolltap.sandbox.paths import scratch_folder
from rolltap.traces.samples import chains, samples
from scripted import ScriptedEngine, running

pytestmark = pytest.mark.outside

EDITED = "hello world\nand a café ✓\n"
INSTRUCTION = "Correct the spelling in notes.txt, and add a last line."
NOTES, OTHER = "/workspace/notes.txt", "/workspace/other.txt"
APPEND = "echo 'and a café ✓' >> notes.txt"


def turns(read, edit, shell):
    """Two reads at once, an edit with the agent's own tool, and a shell command."""
    return [[read(NOTES), read(OTHER)], [edit], [shell(APPEND)]]


SWAP = {"file_path": NOTES, "old_string": "wrold", "new_string": "world"}
PATCH = "*** Begin Patch\n*** Update File: notes.txt\n@@\n-hello wrold\n+hello world\n*** End Patch"
PLAYS = {
    "codex": turns(
        lambda path: ("exec_command", {"cmd": f"cat {path}"}),
        ("exec_command", {"cmd": f"true; apply_patch '{PATCH}'"}),  # not alone, so that it must be on the PATH
        lambda line: ("exec_command", {"cmd": line}),
    ),
    "claude-code": turns(
        lambda path: ("Read", {"file_path": path}), ("Edit", SWAP), lambda line: ("Bash", {"command": line})
    ),
    "gemini-cli": turns(
        lambda path: ("read_file", {"file_path": path}),
        ("replace", SWAP | {"instruction": "Correct it."}),
        lambda line: ("run_shell_command", {"command": line}),
    ),
    "qwen-code": turns(
        lambda path: ("read_file", {"file_path": path}),
        ("edit", SWAP),
        lambda line: ("run_shell_command", {"command": line}),
    ),
    "opencode": turns(
        lambda path: ("read", {"filePath": path}),
        ("edit", {"filePath": NOTES, "oldString": "wrold", "newString": "world"}),
        lambda line: ("bash", {"command": line}),
    ),
    "pi": turns(
        lambda path: ("read", {"path": path}),
        ("edit", {"path": NOTES, "edits": [{"oldText": "wrold", "newText": "world"}]}),
        lambda line: ("bash", {"command": line}),
    ),
    "mini-swe-agent": [
        *turns(
            lambda path: ("bash", {"command": f"cat {path}"}),
            ("bash", {"command": "sed -i s/wrold/world/ notes.txt"}),
            lambda line: ("bash", {"command": line}),
        ),
        [("bash", {"command": "echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT"})],
    ],
}


class Player(ScriptedEngine):
    """Gives the turn after the last one that its prompt shows, so that side calls cannot put it out of step."""

    def __init__(self, tokenizer, play, window):
        super().__init__(tokenizer)
        self.play = play
        self.context_window = window

    def reply(self, prompt):
        done = max(map(int, re.findall(r"This is turn (\d+)\.", prompt)), default=0)
        if "<tools>" not in prompt or "CHECKPOINT COMPACTION" in prompt:  # a title, or a summary
            return f"This is turn {done}."
        calls = self.play[done] if done < len(self.play) else []
        written = [f"\n<tool_call>\n{json.dumps({'name': n, 'arguments': a})}\n</tool_call>" for n, a in calls]
        return f"<think>\nA thought.\n</think>\n\nThis is turn {done + 1}.{''.join(written)}"

    def generate(self, generation):
        self.script.append(self.reply(self.tokenizer.decode(generation.prompt_ids, skip_special_tokens=False)))
        return super().generate(generation)


class Wire(aiohttp.TraceConfig):
    """What passes the bridge."""

    def __init__(self):
        super().__init__()
        self.bodies = defaultdict(bytes)
        self.answers = []

        async def sent(_session, context, event):
            context.number = getattr(context, "number", len(self.bodies))
            self.bodies[context.number] += event.chunk

        async def answered(_session, _context, event):
            self.answers.append((event.url.path, event.response.status))

        self.on_request_chunk_sent.append(sent)
        self.on_request_end.append(answered)


def depth(value):
    inner = value.values() if isinstance(value, dict) else value if isinstance(value, list) else None
    return 0 if inner is None else 1 + max(map(depth, inner), default=0)


async def offline_sandbox():
    try:
        return await choose_sandbox(SandboxSettings(kind="bubblewrap"), lambda _: None)
    except SandboxError as error:
        pytest.skip(str(error))


async def version(name):
    program = find_program(presets()[name].command[0])
    argv = [str(program.path), "--version"]
    if name == "mini-swe-agent":  # it has no such flag, and names its version as it starts
        argv[1] = "--help"
    with scratch_folder() as folder:
        command = Command(argv, folder, 240, env={"PATH": program.search_path}, readable=program.readable)
        return re.search(r"\d+(\.\d+){2}", (await (await offline_sandbox()).run(command)).stdout)[0]


async def work(name, play, codec, folder, window=200_000):
    """One episode of the agent, in which the model makes the play's calls."""
    if not locate(presets()[name].command[0]):
        pytest.skip(f"{name} is not installed: {presets()[name].install}")
    sandbox = await offline_sandbox()
    agent = CommandAgent(AgentSettings(preset=name, seconds=240))
    (workspace := folder / "workspace").mkdir()
    (workspace / "notes.txt").write_text("hello wrold\n")
    (workspace / "other.txt").write_text("the other file\n")
    wire = Wire()
    async with (
        running(codec, folder / "traces", Player(codec.tokenizer, play, window), admin_key="key") as rig,
        aiohttp.ClientSession(trace_configs=[wire]) as http,
    ):
        gateway = GatewayClient(http, rig.url, "key")
        endpoint = await gateway.open(None, None, {}, side_calls=agent.side_calls)
        ending = await agent.run(Assignment(INSTRUCTION, None, 600, workspace, endpoint, sandbox))
        await gateway.end(endpoint.episode_id, ending.status, ending.detail)
        return rig.trace(endpoint.episode_id), ending, wire


def assert_edited(folder, ending, wire):
    assert ending.status == "done", ending.detail
    assert (folder / "workspace" / "notes.txt").read_text() == EDITED
    assert {status for _, status in wire.answers} == {200}, wire.answers


@pytest.fixture(scope="module")
def table():
    rows = []
    yield rows
    head = ["agent", "version", "API", "calls", "chains", "side calls", "first prompt", "largest body", "nesting"]
    if rows:
        print("\n", *(f"| {' | '.join(map(str, row))} |" for row in [head, ["---"] * len(head), *rows]), sep="\n")


@pytest.mark.parametrize("name", presets())
async def test_a_real_agent_edits_a_file_in_one_chain(name, codec_for, tmp_path, table):
    codec = codec_for("qwen3")
    trace, ending, wire = await work(name, PLAYS[name], codec, tmp_path)
    assert_edited(tmp_path, ending, wire)
    [chain], [sample] = chains(trace), samples(trace)
    assert len(chain) == 4
    assert [message.role for message in chain[1].messages[:2]] == ["tool", "tool"]
    assert "the other file" in chain[1].messages[1].content
    trained = codec.tokenizer.decode([i for i, loss in zip(sample.input_ids, sample.loss_mask, strict=True) if loss])
    assert (re.findall(r"This is turn (\d)", trained), trained.count("A thought.")) == (["1", "2", "3", "4"], 4)

    bodies = [body for body in wire.bodies.values() if body]
    counts = [len(trace.calls), len(chains(trace)), sum(call.purpose == "side" for call in trace.calls)]
    sizes = [f"{chain[0].prompt_length:,}", f"{max(map(len, bodies)) // 1000} kB"]
    nesting = max(depth(json.loads(body)) for body in bodies)
    table.append([name, await version(name), chain[0].dialect, *counts, *sizes, nesting])


REWRITTEN = {
    "claude-code": [
        ("Bash", {"command": "cd /workspace && ls"}),
        ("Bash", {"command": "ls", "timeout": "5000"}),
        ("Write", {"file_path": "/workspace/a.py", "content": "x = 1  \n"}),
    ],
    "opencode": [("BASH", {"command": "ls"}), ("no_such_tool", {})],
}


@pytest.mark.parametrize("name", REWRITTEN)
async def test_tool_calls_that_an_agent_repairs_in_its_history_keep_the_chain(name, codec_for, tmp_path):
    play = [*([call] for call in REWRITTEN[name]), *PLAYS[name]]
    trace, ending, wire = await work(name, play, codec_for("qwen3"), tmp_path)
    assert_edited(tmp_path, ending, wire)
    assert [len(chain) for chain in chains(trace)] == [len(play) + 1]


async def test_codex_compacts_before_the_served_models_window_is_full(codec_for, tmp_path):
    play = [*([("exec_command", {"cmd": f"seq {start} 500"})] for start in range(14)), *PLAYS["codex"]]
    trace, ending, wire = await work("codex", play, codec_for("qwen3"), tmp_path, window=32_768)
    assert_edited(tmp_path, ending, wire)
    assert len(chains(trace)) > 1
