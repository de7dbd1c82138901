"""A workspace that is a repository at one commit, with none of its history: from a local clone, or from an image."""

import shutil
from dataclasses import dataclass
from pathlib import Path

from rolltap.core.cancellation import run_uncancellable
from rolltap.core.errors import RolltapError
from rolltap.harness.tasks.base import Environment
from rolltap.harness.tasks.environments.interpreter import Interpreter
from rolltap.sandbox.base import Sandbox
from rolltap.sandbox.defaults import SandboxWithDefaults
from rolltap.sandbox.paths import always_readable, program_paths, scratch_folder
from rolltap.verifiers.suites.patches import git
from rolltap.verifiers.suites.suite import ROOTS
from rolltap.verifiers.workspace import cleared

_NO_GIT = "git is not installed (apt install git)"
_CONDA = "/opt/miniconda3/envs/testbed/bin:/opt/miniconda3/bin"  # where SWE-bench's images keep their Python
_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"


@dataclass(frozen=True)
class LocalRepository:
    clone: Path
    commit: str
    python: Interpreter | None = None

    def missing_requirements(self, sandbox: Sandbox) -> str | None:
        if not shutil.which("git"):
            return _NO_GIT
        readable = [*always_readable(), *(program_paths(Path(self.python.program)) if self.python else ())]
        for folder in readable:
            if self.clone.is_relative_to(folder.resolve()):
                return f"the agent could read the fix in {self.clone}, since it can read {folder}. Keep the two apart"
        try:
            self._git("cat-file", "-e", f"{self.commit}^{{commit}}")
        except RolltapError:
            return f"{self.clone} is not a git repository with the commit {self.commit}. Fetch it there"
        return self.python.missing_requirements(sandbox) if self.python else None

    async def start(self, workspace: Path, sandbox: Sandbox) -> Sandbox:
        await run_uncancellable(lambda: self._fill(workspace))
        roots = [root for root in ROOTS if root == "." or not (workspace / root / "__init__.py").exists()]
        sandbox = SandboxWithDefaults(sandbox, env={"PYTHONPATH": ":".join(roots)})  # ahead of any installed copy
        return await self.python.start(workspace, sandbox) if self.python else sandbox

    def _fill(self, workspace: Path) -> None:
        """Check the commit out through an index of its own, since `git archive` leaves out and rewrites files."""
        with scratch_folder() as scratch:
            variables = {"GIT_INDEX_FILE": str(scratch / "index"), "GIT_WORK_TREE": str(workspace)}
            self._git("read-tree", "--no-sparse-checkout", self.commit, **variables)
            self._git("checkout-index", "--all", **variables)
        _begin_history(workspace, "--force")

    def _git(self, *arguments: str, **variables: str) -> None:
        store = self.clone / ".git" if (self.clone / ".git").exists() else self.clone
        git(self.clone, "--git-dir", str(store), "-c", "core.splitIndex=false", *arguments, **variables)


@dataclass(frozen=True)
class ImageRepository:
    image: Environment

    def missing_requirements(self, sandbox: Sandbox) -> str | None:
        return self.image.missing_requirements(sandbox) if shutil.which("git") else _NO_GIT

    async def start(self, workspace: Path, sandbox: Sandbox) -> Sandbox:
        sandbox = await self.image.start(workspace, sandbox)
        await run_uncancellable(lambda: _begin_history(workspace))
        return SandboxWithDefaults(sandbox, env={"PATH": f"{_CONDA}:{_PATH}"})


@dataclass(frozen=True)
class Unavailable:
    cause: str

    def missing_requirements(self, sandbox: Sandbox) -> str | None:
        return self.cause

    async def start(self, workspace: Path, sandbox: Sandbox) -> Sandbox:
        raise RolltapError(self.cause)


def _begin_history(workspace: Path, *options: str) -> None:
    """Replace the history by one commit with a fixed id, so that `git diff` works and no later commit is found."""
    cleared(workspace, ".git")
    git(workspace, "init", "--quiet", "--template=", "--initial-branch=main")
    git(workspace, "config", "user.name", "agent")
    git(workspace, "config", "user.email", "agent@localhost")
    git(workspace, "-c", "core.bigFileThreshold=1", "add", "--all", *options)  # one pack, not a file for each object
    dates = dict.fromkeys(("GIT_AUTHOR_DATE", "GIT_COMMITTER_DATE"), "2000-01-01T00:00:00Z")
    git(workspace, "-c", "gc.auto=0", "commit", "--quiet", "--allow-empty", "--message", "Start", **dates)
