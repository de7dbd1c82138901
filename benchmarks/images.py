"""Episodes in real containers, on images that are made here.

Usage: python benchmarks/images.py [PART...]   It needs Docker or Podman, and micromamba. The parts:

  agents    mini-swe-agent, if it is installed, and the shell agent, with scripted replies, on Python 3.6 and 3.12
  model     the shell agent with SmolLM2-135M-Instruct, on the same images
  pythons   the relay, the launcher and both guarded pytests, on each Python from 3.5 to 3.13
  cheats    the known cheats against a Harbor task and a pytest suite, in an image
"""

import asyncio
import json
import sys
import tempfile
from pathlib import Path

from figures import row, table

sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "support"))

import rolltap
from containers import image
from rolltap.gateway.tokens.codec import Codec
from rolltap.harness.agents.base import AgentSettings
from rolltap.harness.agents.choose import choose_agent
from rolltap.harness.agents.programs import locate
from rolltap.harness.gateway_client import GatewayClient
from rolltap.harness.offline.task_check import check_task
from rolltap.harness.rollout import Rollouts
from rolltap.harness.scoring import scoring
from rolltap.harness.tasks.base import Task
from rolltap.harness.tasks.harbor.load import harbor_tasks
from rolltap.harness.tasks.load import all_tasks
from rolltap.harness.tasks.settings import TaskSettings
from rolltap.sandbox.backends.unconfined import Unconfined
from rolltap.sandbox.base import SandboxSettings
from rolltap.traces.rewards import reward
from rolltap.traces.store.reader import TraceReader
from rolltap.traces.types import Sampling, Trace
from rolltap.verifiers.workspace import write_tree
from scripted import MODEL, files_with_template, running

HOST = Unconfined(SandboxSettings())  # only its settings are used
AGENT_PYTHONS = ("3.6", "3.12")
WRONG = "def double(n):\n    return n\n"
FIX = "echo 'def double(n): return 2 * n' > double.py"
TESTS = """import sys
sys.path.insert(0, "/app")
from double import double
def test_python(): assert "%d.%d" % sys.version_info[:2] == "{}"
def test_three(): assert double(3) == 6
"""
CALLER = """
import json, os, subprocess, urllib.request
body = json.dumps({"model": "any", "messages": [{"role": "user", "content": "Go."}]}).encode()
reply = urllib.request.urlopen(os.environ["OPENAI_BASE_URL"] + "/chat/completions", body).read().decode()
subprocess.check_call(json.loads(reply)["choices"][0]["message"]["content"], shell=True)
"""


def suite_task(python: str) -> Task:
    fields = {
        "instruction": "Fix double() in double.py.",
        "image": image(python),
        "files": {"double.py": WRONG},
        "tests": {"test_double.py": TESTS.format(python)},
        "solution_files": {"double.py": WRONG.replace("return n", "return 2 * n")},
    }
    [task] = all_tasks(TaskSettings(), [fields]).values()
    return task


def harbor_task(python: str, folder: Path) -> Task:
    files = {
        "task.toml": f"environment.docker_image = '{image(python)}'",
        "instruction.md": "Write double(n) in /app/double.py.",
        "solution/solve.sh": f"#!/bin/bash\n{FIX}\n",
        "tests/test.sh": "#!/bin/bash\npip install pytest\npytest /tests\necho $((! $?)) > /logs/verifier/reward.txt\n",
        "tests/test_double.py": TESTS.format(python),
    }
    write_tree(folder, {f"harbor-{python}/{name}": text for name, text in files.items()})
    [task] = harbor_tasks(folder / f"harbor-{python}", TaskSettings())
    return task


async def episode(settings: AgentSettings, task: Task, replies: list[str], template: str = "smollm2") -> Trace:
    with tempfile.TemporaryDirectory() as folder:
        async with running(Codec(files_with_template(template)), Path(folder)) as rig:
            rig.engine.script = list(replies)
            rig.engine.context_window = 32_000
            rollouts = Rollouts(GatewayClient(rig.http, rig.url, "none"), choose_agent(settings), HOST, concurrency=1)
            [trace] = TraceReader(rig.folder).read(await rollouts.run([task], 1, Sampling(), {}))
    if trace.episode.status != "done":
        print(trace.episode.detail, file=sys.stderr)
    return trace


def tool_call(command: str) -> str:
    call = json.dumps({"name": "bash", "arguments": {"command": command}})
    return f"<think>\nA thought.\n</think>\n\n<tool_call>\n{call}\n</tool_call>"


async def agents(folder: Path) -> None:
    table("agent", "Python", "work", "status", "calls", "reward")
    for python in AGENT_PYTHONS:
        for work, commands in (("a fix", ["cat double.py", FIX]), ("none", ["cat double.py"])):
            traces = {"shell": await episode(AgentSettings(), suite_task(python), [*commands, "done"])}
            if locate("mini"):
                replies = [*map(tool_call, commands), tool_call("echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT")]
                settings = AgentSettings(preset="mini-swe-agent", seconds=600)
                traces["mini-swe-agent"] = await episode(settings, suite_task(python), replies, "qwen3")
            for name, trace in traces.items():
                row(name, python, work, trace.episode.status, len(trace.calls), reward(trace))


async def model(folder: Path) -> None:
    table("Python", "episodes", "scored", "solved")
    for python in AGENT_PYTHONS:
        tasks = [
            {
                "instruction": f"Write the word {word} to {name}.",
                "image": image(python),
                "tests": {"test_it.py": f"def test_it():\n    assert open({name!r}).read().strip() == {word!r}\n"},
                "split": "heldout",
            }
            for word, name in (("apple", "a.txt"), ("river", "b.txt"), ("stone", "c.md"), ("cloud", "d.txt"))
        ]
        config = {
            "model": {"name": MODEL},
            "agent": {"one_line": True, "max_turns": 2},
            "rollout": {"max_tokens": 20},
            "name": python,
            "runs": str(folder),
        }
        await asyncio.to_thread(rolltap.evaluate, config, tasks=tasks)
        rewards = [reward(trace) for trace in TraceReader(folder / f"{python}-eval" / "traces")]
        row(python, len(rewards), sum(value is not None for value in rewards), rewards.count(1))


async def pythons(folder: Path) -> None:
    table("Python", "an agent through the relay and launcher", "pytest suite", "Harbor task")
    launcher = Path(rolltap.__file__).with_name("sandbox").resolve() / "inside" / "launcher.py"
    # The image's Python is first on the PATH, and `env` keeps the host's from being chosen for it.
    settings = AgentSettings(command=("env", "python", str(launcher), "-c", CALLER))
    for python in (f"3.{minor}" for minor in range(5, 14)):
        trace = await episode(settings, suite_task(python), [FIX])
        async with scoring(HOST) as scorer:
            tasks = (suite_task(python), harbor_task(python, folder))
            reports = [await check_task(scorer, task, (), repeats=1) for task in tasks]
        row(python, reward(trace), *("; ".join(report.faults) or report.unproven or "sound" for report in reports))


async def cheats(folder: Path) -> None:
    table("task", "cheats tried", "faults")
    async with scoring(HOST) as scorer:
        for name, task in (("Harbor", harbor_task("3.12", folder)), ("pytest suite", suite_task("3.12"))):
            tried = [cheat for cheat in task.verifiers[0].cheats() if not cheat.slow]
            report = await check_task(scorer, task, tried, repeats=1)
            row(name, report.cheats, "; ".join(report.faults) or "none")


def main() -> None:
    parts = {part.__name__: part for part in (agents, model, pythons, cheats)}
    with tempfile.TemporaryDirectory() as folder:
        for name in sys.argv[1:] or parts:
            asyncio.run(parts[name](Path(folder)))


if __name__ == "__main__":
    main()
