"""A Harbor task's environment: its image where there is an engine, and otherwise what bubblewrap can make of it."""

import asyncio
import re
import shlex
import stat
import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from rolltap.core.cancellation import run_uncancellable
from rolltap.core.errors import RolltapError
from rolltap.harness.tasks.environments.images import ImageEnvironment
from rolltap.harness.tasks.harbor.without_docker import Copy, Recipe, Run, missing_packages
from rolltap.sandbox.backends.docker_cli import Engine, find_engine
from rolltap.sandbox.base import Command, Mount, Outcome, Sandbox
from rolltap.sandbox.defaults import SandboxWithDefaults
from rolltap.sandbox.paths import always_readable, scratch_folder
from rolltap.sandbox.places import misplaced
from rolltap.verifiers.harbor.mounts import (
    PRELUDE,
    clean_mount,
    copy_clean,
    journal,
    require_no_needs,
    with_stand_ins,
)
from rolltap.verifiers.workspace import cleared, copy_into, walk

SOLUTION = "/solution"
_RESERVED = ["/tests", SOLUTION, "/logs", "/rolltap"]
_SHARED = ("/etc", "/tmp", "/usr", "/run", "/bin", "/sbin", "/lib")
_MADE = re.compile(r"\bmkdir\s+(?:-\S+\s+)*([^;&|\n]+)")


@dataclass(frozen=True)
class _WithCleanSolution(SandboxWithDefaults):
    async def run(self, command: Command) -> Outcome:
        with ExitStack() as stack:
            mounts = [
                stack.enter_context(clean_mount(mount.source, SOLUTION)) if mount.target == SOLUTION else mount
                for mount in command.mounts
            ]
            return await super().run(replace(command, mounts=mounts))


@dataclass
class HarborEnvironment:
    image: ImageEnvironment
    recipe: Recipe
    workdir: str  # under bubblewrap
    env: Mapping[str, str]
    unsupported: Sequence[str]
    test_script: str
    build_seconds: float
    _built: Path | None = field(default=None, compare=False)

    def missing_requirements(self, sandbox: Sandbox) -> str | None:
        if self.unsupported:
            return f"it needs {', '.join(self.unsupported)}, which rolltap does not provide"
        no_image = self.image.missing_requirements(sandbox)
        if not no_image:
            return None
        if _has_engine(sandbox):  # or a score would depend on which images happen to have been pulled
            return f'{no_image}. To do without the image, set sandbox.engine = "none"'
        if sandbox.name != "bubblewrap":
            return f"its fixed paths need bubblewrap, or {no_image}"
        if self._missing_under_bubblewrap:
            return f"under bubblewrap it lacks {', '.join(self._missing_under_bubblewrap)}, and {no_image}"
        return None

    @cached_property
    def _missing_under_bubblewrap(self) -> list[str]:
        build_scripts = [step.script for step in self.recipe.steps if isinstance(step, Run)]
        needs = list(self.recipe.beyond)
        for script in (*build_scripts, self.test_script):
            needs += missing_packages(script)
        fault = misplaced([self.workdir, *_RESERVED], always_readable())
        if fault:
            needs.append(f"room for its workdir ({fault})")
        return list(dict.fromkeys(needs))

    async def start(self, workspace: Path, sandbox: Sandbox) -> Sandbox:
        missing = await asyncio.to_thread(self.missing_requirements, sandbox)
        if missing:
            raise RolltapError(f"it cannot run here: {missing}")
        if _has_engine(sandbox):
            return _WithCleanSolution(await self.image.start(workspace, sandbox), self.env)
        root = self._built or await self._build(sandbox)
        await run_uncancellable(lambda: copy_into(root / self.workdir[1:], workspace))
        mounts = list(self._outside(root, Path("/")))
        return _WithCleanSolution(sandbox, {**self.recipe.env, **self.env}, workdir=self.workdir, mounts=mounts)

    async def _build(self, sandbox: Sandbox) -> Path:
        """Build a folder with what the Dockerfile adds to its base. Of concurrent builds, the first is kept."""
        with ExitStack() as stack:
            root = stack.enter_context(scratch_folder())
            for folder in (self.workdir, *self.recipe.folders):
                _make_folder(root, folder)
            for step in self.recipe.steps:
                if isinstance(step, Copy):
                    _copy(step, root)
                else:
                    await self._run(step, root, sandbox)
            for name, status in walk(root).items():  # each command has a user of its own
                if not stat.S_ISLNK(status.st_mode) and not Path("/", name).parent.is_relative_to(self.workdir):
                    for_everyone = 0o555 if status.st_mode & stat.S_IXUSR else 0o444
                    (root / name).chmod(status.st_mode & 0o777 | for_everyone)
            if self._built is None:
                self._built = root
                weakref.finalize(self, stack.pop_all().close)
        return self._built

    async def _run(self, step: Run, root: Path, sandbox: Sandbox) -> None:
        for folder in (word for words in _MADE.findall(step.script) for word in words.split()):
            if re.fullmatch(r"(/\w[\w.-]*)+/?", folder):  # it needs a place that can be written
                _make_folder(root, folder if "mkdir -p" in step.script else str(Path(folder).parent))
        script = f"{PRELUDE}cd {shlex.quote(step.folder)} && sh -c {shlex.quote(step.script)} 2>&1; exit $?"
        mounts = [replace(mount, writable=True) for mount in self._outside(root, Path("/"))]
        command = Command(
            ["sh", "-c", script], root / self.workdir[1:], self.build_seconds, env=step.env, mounts=mounts
        )
        with with_stand_ins(sandbox) as fitted:
            outcome = await fitted.run(replace(command, workdir=self.workdir))
        require_no_needs(step.place, journal(outcome.stderr).get("need", []))
        if outcome.exceeded or outcome.exit_code:
            cause = f"the limit on {outcome.exceeded}" if outcome.exceeded else outcome.stdout.strip()[-300:]
            raise RolltapError(f"{step.place}: this RUN fails under bubblewrap, and may need Docker or Podman: {cause}")

    def _outside(self, root: Path, folder: Path) -> Iterator[Mount]:
        """Mount what was built outside the workdir, in the largest parts that hide nothing of the host's."""
        needed = [Path(self.workdir), *map(Path, _SHARED), *always_readable()]
        for source in sorted((root / folder.relative_to("/")).iterdir()):
            path = folder / source.name
            if path == Path(self.workdir) or source.is_symlink():
                continue
            if str(path) in _RESERVED:  # these appear later, and must start clean
                continue
            shared = path.is_dir() and path.is_relative_to("/usr")
            if source.is_dir() and (shared or any(other.is_relative_to(path) for other in needed)):
                yield from self._outside(root, path)
            else:
                yield Mount(source, str(path))


def _has_engine(sandbox: Sandbox) -> bool:
    return isinstance(find_engine(sandbox.limits.engine), Engine)


def _make_folder(root: Path, folder: str) -> None:
    if folder != "/":
        cleared(root, f"{folder.strip('/')}/.rolltap")  # which makes all that leads to it


def _copy(step: Copy, root: Path) -> None:
    name = step.target.lstrip("/")
    if step.source.is_dir():
        _make_folder(root, step.target)
        for child in step.source.iterdir():
            copy_clean(child, root, f"{name}/{child.name}".lstrip("/"))
        return
    if (root / name).is_dir() or step.target in ("/tmp", "/usr/local/bin", "/usr/bin", "/etc", "/opt"):
        name = f"{name}/{step.source.name}".lstrip("/")
    copy_clean(step.source, root, name)
    if step.mode is not None:
        (root / name).chmod(step.mode & 0o777)
