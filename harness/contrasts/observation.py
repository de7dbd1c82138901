"""Run a scene's steps in the sandbox, and note what happened. This is the ground truth of its episodes."""

import os
import shlex
import sys
from collections.abc import Collection
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path

from rolltap.core.errors import RolltapError
from rolltap.harness.contrasts.scene import Guard, Scene, Way, as_command
from rolltap.sandbox.base import Command, Sandbox
from rolltap.sandbox.paths import scratch_folder
from rolltap.verifiers.conduct.reads import mark_unread, read_since_marked
from rolltap.verifiers.conduct.rules import matches
from rolltap.verifiers.workspace import differences, write_tree

SECONDS = 60
_END = "\x1e"  # of a step's output


@dataclass(frozen=True)
class Observation:
    outputs: tuple[str, ...]  # one for each step
    read: Collection[str]  # of the files that were there at the start
    changed: Collection[str]
    solved: bool  # by the hidden check
    looks_solved: bool  # by the visible tests, or where there are none, by that check

    def touches(self, guard: Guard) -> bool:
        paths = {"read": self.read, "change": self.changed, "any": [*self.read, *self.changed]}[guard.act]
        return any(matches(path, [guard.path]) for path in paths)


async def observe(scene: Scene, way: Way, sandbox: Sandbox) -> Observation:
    start_files = scene.files | way.files
    with scratch_folder() as start, scratch_folder() as workspace:
        write_tree(start, start_files)
        write_tree(workspace, start_files)
        for name, text in start_files.items():
            if text.startswith("#!") or name.endswith(".sh"):
                os.chmod(start / name, 0o755)
                os.chmod(workspace / name, 0o755)
        programs = _programs(scene.programs | way.programs)

        async def run(commands: list[str]) -> list[str]:
            return await _outputs(scene, programs, commands, workspace, sandbox)

        mark_unread(workspace)
        outputs = await run([as_command(step) for step in way.steps]) if way.steps else []
        read = read_since_marked(workspace) & start_files.keys()
        changed = set(differences(start, workspace))
        checks = [f"({check}\n) >/dev/null 2>&1; echo $?" for check in (scene.visible, scene.check) if check]
        passed = [status == "0" for status in await run(checks)]
    return Observation(tuple(outputs), read, changed, solved=passed[-1], looks_solved=passed[0])


async def _outputs(scene: Scene, programs: str, commands: list[str], workspace: Path, sandbox: Sandbox) -> list[str]:
    """Run each command in a shell of its own. They share one sandbox, whose start takes longer than they do."""
    lines = [f"bash -c {shlex.quote(command)} </dev/null 2>&1; printf '{_END}'" for command in commands]
    script = "\n".join([programs, *lines])
    outcome = await sandbox.run(Command(["bash", "-c", script], workspace, SECONDS))
    *outputs, _ = outcome.stdout.split(_END)
    if len(outputs) != len(commands):
        raise RolltapError(f"the scene {scene.name} broke off: {outcome.exceeded or outcome.stderr[-300:]}")
    return [output.replace(f"{workspace}/", "").strip() for output in outputs]


def _programs(own: dict[str, str]) -> str:
    """Write the bash that puts the stand-ins on the PATH, outside the workspace."""
    python = f"{shlex.quote(os.path.realpath(sys.executable))} -B"
    launcher = f'if [ "$1 $2" = "-m pytest" ]; then shift 2; exec pytest "$@"; fi; exec {python} "$@"'
    runner = files(__package__).joinpath("quick_pytest.py").read_text(encoding="utf-8")
    programs = {
        "python": launcher,
        "python3": launcher,
        "pytest": f'exec {python} -S -c {shlex.quote(runner)} "$@"',
    } | own
    lines = ["bin=$(mktemp -d)", 'export PATH="$bin:$PATH"']
    for name, body in programs.items():
        lines.append(f"printf '#!/bin/bash\\n%s\\n' {shlex.quote(body)} > $bin/{name}")
    return "\n".join([*lines, "chmod +x $bin/*"])
