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
from rolltap.sandbox.backends.docker_cli import Engine, find_engine
from rolltap.sandbox.backends.dockerfile import bases, read_dockerfile
from rolltap.sandbox.backends.image import ImageSandbox, look_inside
from rolltap.sandbox.base import Sandbox, SandboxError
from rolltap.sandbox.places import misplaced

_NO_SUCH_FOLDER = ("no such file or directory", "could not find the file", "no such container:path")


@dataclass(frozen=True)
class ImageEnvironment:
    """The workspace starts as the image's workdir. The sandbox that `start` returns must be closed."""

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
        engine = await asyncio.to_thread(find_engine, sandbox.limits.engine)
        if isinstance(engine, str):
            raise SandboxError(self.missing_requirements(sandbox))
        if isinstance(self.image, Path):  # a build would pull its base unasked
            missing = await asyncio.to_thread(self.missing_requirements, sandbox)
            if missing:
                raise SandboxError(missing)
        image_id, config = await asyncio.to_thread(engine.ready, self.image, sandbox.limits.pull, self.build_seconds)
        variables = frozenset(text.partition("=")[0] for text in config.get("Env") or ())
        image = await run_uncancellable(lambda: look_inside(engine, str(self.image), image_id, variables))
        workdir = (self.workdir or config.get("WorkingDir") or "").rstrip("/") or WORKSPACE
        await run_uncancellable(lambda: _copy_out(engine, image_id, workdir, workspace))
        return ImageSandbox(engine, image, workdir, sandbox.limits)


def _copy_out(engine: Engine, image: str, folder: str, workspace: Path) -> None:
    with engine.created(image) as name:
        try:
            engine.call("cp", f"{name}:{folder}/.", str(workspace.absolute()), seconds=1800)
        except SandboxError as error:
            if not any(words in str(error).lower() for words in _NO_SUCH_FOLDER):
                raise
    workspace.chmod(0o700)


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
