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
        engine = find_engine(sandbox.limits.engine)
        if isinstance(engine, str):
            return f"its image needs Docker or Podman ({engine})"
        names = [self.image] if isinstance(self.image, str) else bases(read_dockerfile(self.image / "Dockerfile"))
        for name in names:
            if not sandbox.limits.pull and not engine.has(name):
                return f"the image {name} is not on this machine. Run `{engine.name} pull` on it, or set sandbox.pull"
        return None

    async def start(self, workspace: Path, sandbox: Sandbox) -> Sandbox:
        engine = find_engine(sandbox.limits.engine)
        if isinstance(engine, str):
            raise SandboxError(self.missing_requirements(sandbox))
        if isinstance(self.image, Path):  # a build would pull its base unasked
            missing = await asyncio.to_thread(self.missing_requirements, sandbox)
            if missing:
                raise SandboxError(missing)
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
    """Run a task in its row's `image`. One that begins with a dot or a slash is a folder with a Dockerfile."""
    fields = row.fields(_Fields)
    fault = None if fields.workdir is None else misplaced([fields.workdir])
    if fault:
        raise RolltapError(f"{row.place}: workdir: {fault}")
    image: str | Path = fields.image
    if fields.image.startswith((".", "/")):
        image = (row.folder / fields.image).resolve()
        try:
            read_dockerfile(image / "Dockerfile")
        except RolltapError as error:
            raise RolltapError(f"{row.place}: image: {error}") from error
    return replace(task, environment=ImageEnvironment(image, fields.workdir))
