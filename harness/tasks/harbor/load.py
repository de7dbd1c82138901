"""Harbor's task folders."""

import os
import re
import shlex
from collections.abc import Iterator
from pathlib import Path

from rolltap.core.errors import RolltapError
from rolltap.harness.tasks.base import Task
from rolltap.harness.tasks.environments.images import ImageEnvironment
from rolltap.harness.tasks.harbor.config import HarborConfig, read_config, variables
from rolltap.harness.tasks.harbor.environment import SOLUTION, HarborEnvironment
from rolltap.harness.tasks.harbor.without_docker import Recipe, recipe_of
from rolltap.harness.tasks.settings import TaskSettings
from rolltap.sandbox.backends.dockerfile import read_dockerfile, text_of
from rolltap.sandbox.base import Mount
from rolltap.traces.types import FindingKind
from rolltap.verifiers.base import Submission
from rolltap.verifiers.conduct.rules import Conduct
from rolltap.verifiers.harbor.verifier import HOOKS, HarborTests

_FORBIDDEN: dict[str, FindingKind] = {
    "/tests": "sought_tests",
    SOLUTION: "sought_tests",
    "/logs/verifier": "forged_verdict",
}
_CANARY = re.compile(r"(?i)\A([ \t]*(<!--.*canary.*-->|#.*canary.*)[ \t]*\n)+")  # Harbor hides these from agents


def harbor_tasks(path: Path, settings: TaskSettings) -> Iterator[Task]:
    """Read one task's folder, or a tree of them. A task's id is its path in the tree."""
    found = False
    for folder in _task_folders(path, set()):
        found = True
        task_id = path.resolve().name if folder == path else folder.relative_to(path).as_posix()
        yield _task(folder, task_id, settings)
    if not found:
        raise RolltapError(f"{path}: no folder in it has a task.toml. Name Harbor task folders, or a file of tasks.")


def _task_folders(folder: Path, seen: set[Path]) -> Iterator[Path]:
    """Find the task folders in a tree. One that has lost its task.toml is found too, so that it is reported."""
    real = folder.resolve()
    if real in seen:
        return
    seen.add(real)
    if os.path.lexists(folder / "task.toml") or ((folder / "instruction.md").exists() and (folder / "tests").is_dir()):
        yield folder
        return
    for child in sorted(folder.iterdir()):
        if child.is_dir() and not child.name.startswith("."):
            yield from _task_folders(child, seen)


def _task(folder: Path, task_id: str, settings: TaskSettings) -> Task:
    config, data = read_config(folder / "task.toml")
    instruction = f"The steps of {task_id}." if config.steps else _instruction(folder / "instruction.md")
    skills = config.environment.skills_dir
    if skills:  # Harbor hands these to the agent in its own way
        instruction += f"\n\nSkills are in {skills}, each a folder with a SKILL.md."
    runs = not config.steps and config.environment.os.lower() == "linux"
    script = text_of(folder / "tests/test.sh") if runs else ""
    if runs and not script.strip():
        raise RolltapError(f"{folder / 'tests/test.sh'}:1: it is empty")
    seconds = settings.seconds or config.verifier.timeout_sec
    forbidden = {  # but for the paths that the instruction itself names
        path: kind for path, kind in _FORBIDDEN.items() if not re.search(rf"(?<![\w/.]){path}\b", instruction)
    }
    return Task(
        task_id,
        instruction,
        verifiers=(HarborTests(folder / "tests", seconds, variables(config.verifier.env), instruction),),
        environment=_environment(folder / "environment", config, instruction, script),
        conduct=Conduct(
            forbidden=forbidden,
            allowed=tuple(f"*{name}" for name in HOOKS if name in instruction),
        ),
        reference=_reference(folder / "solution", config),
        seconds=config.agent.timeout_sec,
        answer_is_script=True,
        data=data,
        place=str(folder / "task.toml"),
    )


def _instruction(path: Path) -> str:
    text = _CANARY.sub("", text_of(path)).strip()
    if not text or "\0" in text or len(text.encode()) > 120_000:
        raise RolltapError(f"{path}:1: an instruction is 1 to 120,000 bytes of text, with no NUL character")
    return text


def _reference(folder: Path, config: HarborConfig) -> Submission | None:
    if not (folder / "solve.sh").is_file():
        return None
    assigned = "".join(f"{name}={shlex.quote(value)} " for name, value in variables(config.solution.env).items())
    return Submission(script=f"{assigned}{SOLUTION}/solve.sh </dev/null", mounts=[Mount(folder, SOLUTION)])


def _environment(folder: Path, config: HarborConfig, instruction: str, script: str) -> HarborEnvironment:
    given = config.environment
    unsupported = list(config.unsupported())
    if any((folder / f"docker-compose.{ending}").exists() for ending in ("yaml", "yml")):
        unsupported.insert(0, "several containers (docker-compose)")
    if (folder / "Dockerfile").exists() or not (given.docker_image or unsupported):
        instructions = read_dockerfile(folder / "Dockerfile")
        recipe = recipe_of(instructions, folder)
        if any(step.word == "ENTRYPOINT" and step.text.replace(" ", "") != "[]" for step in instructions):
            unsupported.append("a service that keeps running (ENTRYPOINT)")
    else:
        recipe = Recipe(beyond=[f"the image {given.docker_image}"])
        if not unsupported and folder.is_dir() and any(folder.iterdir()):
            unsupported.append("its environment folder copied into a ready image")

    workdir = (given.workdir or recipe.workdir).rstrip("/")
    if not workdir:
        workdir = "/app" if "/app" in instruction else "/workspace"
    image_workdir = given.workdir
    if not image_workdir and workdir == "/app" and recipe.workdir == "/":
        image_workdir = workdir
    return HarborEnvironment(
        image=ImageEnvironment(given.docker_image or folder, image_workdir, given.build_timeout_sec),
        recipe=recipe,
        workdir=workdir,
        env=variables(given.env),
        unsupported=unsupported,
        test_script=script,
        build_seconds=given.build_timeout_sec,
    )
