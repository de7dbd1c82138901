"""Tasks that run in a container image."""

import asyncio
from dataclasses import dataclass, replace
from pathlib import Path

from pydantic import BaseModel, Field

from rolltap.core.cancellation import run_uncancellable
from rolltap.core.errors import RolltapError
from rolltap.harness.tasks.base import Task
from rolltap.harness.tasks.readers.rows import Row
from rolltap.sandbox.backends.bubblewrap import WORKSPACE
from rolltap.sandbox.backends.container import Container, created
from rolltap.sandbox.backends.docker_cli import find_engine
from rolltap.sandbox.backends.dockerfile import bases, read_dockerfile
from rolltap.sandbox.base import Sandbox, SandboxError
from rolltap.sandbox.places import misplaced

_NO_SUCH_FOLDER = ("no such file or directory", "could not find the file", "no such container:path")


@dataclass(frozen=True)
class ImageEnvironment:
    """The workspace starts as the image's workdir. It alone lasts from one command to the next, and into the tests."""

    image: str | Path
    """A name, or a folder with a Dockerfile."""
    workdir: str | None = None  # by default the image's own
    build_seconds: float = 1800

    def missing_requirements(self, sandbox: Sandbox) -> str | None:
        if isinstance(engine := find_engine(sandbox.limits.engine), str):
            return f"its image needs Docker or Podman ({engine})"
        names = [self.image] if isinstance(self.image, str) else bases(read_dockerfile(self.image / "Dockerfile"))
        if not sandbox.limits.pull and (absent := next((name for name in names if not engine.has(name)), None)):
            return f"the image {absent} is not on this machine. Run `{engine.name} pull` on it, or set sandbox.pull"
        return None

    async def start(self, workspace: Path, sandbox: Sandbox) -> Sandbox:
        if isinstance(engine := find_engine(sandbox.limits.engine), str):
            raise SandboxError(self.missing_requirements(sandbox))
        if isinstance(self.image, Path) and (unmet := await asyncio.to_thread(self.missing_requirements, sandbox)):
            raise SandboxError(unmet)  # a build would pull its base unasked
        image, config = await asyncio.to_thread(engine.ready, self.image, sandbox.limits.pull, self.build_seconds)
        workdir = (self.workdir or config.get("WorkingDir") or "").rstrip("/") or WORKSPACE
        async with created(engine, image) as name:
            try:
                await run_uncancellable(lambda: engine.call("cp", f"{name}:{workdir}/.", str(workspace), seconds=1800))
            except SandboxError as error:
                if not any(words in str(error).lower() for words in _NO_SUCH_FOLDER):
                    raise
        workspace.chmod(0o700)
        return Container(engine, image, workdir, sandbox.limits)


class _Fields(BaseModel):
    image: str = Field(pattern=r"^[\w./~][^\x00\n]*$")
    workdir: str | None = None


def with_image(task: Task, row: Row) -> Task:
    """An `image` that begins with a dot or a slash is a folder with a Dockerfile."""
    fields = row.fields(_Fields)
    if fields.workdir is not None and (fault := misplaced([fields.workdir])):
        raise RolltapError(f"{row.place}: workdir: {fault}")
    image: str | Path = fields.image
    if fields.image.startswith((".", "/")):
        image = (row.folder / fields.image).resolve()
        try:
            read_dockerfile(image / "Dockerfile")
        except RolltapError as error:
            raise RolltapError(f"{row.place}: image: {error}") from error
    return replace(task, environment=ImageEnvironment(image, fields.workdir))
