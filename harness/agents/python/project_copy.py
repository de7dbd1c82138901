"""The copy of a project's files that the sandbox reads.

A copy shows nothing else of the project's folder, is readable by the sandbox's user whatever the originals' modes,
and does not change when the user edits the project during a run.
"""

import shutil
import weakref
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from rolltap.core.errors import RolltapError, describe
from rolltap.sandbox.scratch import new_folder, remove_folder

_MAX_COPIED_BYTES = 64 << 20


class ProjectCopy:
    """Each file lies at its own absolute path under one folder, so that paths between files still hold."""

    def __init__(self, files: Iterable[Path], readable: Sequence[Path]) -> None:
        """What the sandbox can read anyway is linked and not copied, and so are large files."""
        outer = new_folder()
        weakref.finalize(self, remove_folder, outer)
        self._root = outer / "copy"
        self._root.mkdir()
        files = set(files)
        large = [file for file in files if file.stat().st_size > _MAX_COPIED_BYTES]
        linked = {*readable, *large}
        self.readable = [self._root, *large]

        for path in files | linked:
            if not linked.isdisjoint(path.parents):
                continue
            copy = self.path(path)
            try:
                copy.parent.mkdir(parents=True, exist_ok=True)
                if path in linked:
                    copy.symlink_to(path)
                else:
                    shutil.copyfile(path, copy)
                    copy.chmod(0o755 if path.stat().st_mode & 0o100 else 0o644)
            except OSError as error:
                raise RolltapError(f"agent.command: cannot copy {path} for the sandbox: {describe(error)}") from error
            for parent in copy.relative_to(self._root).parents:
                (self._root / parent).chmod(0o755)

    def path(self, original: Path) -> Path:
        return self._root / original.relative_to("/")


@contextmanager
def linked_into(workspace: Path, targets: Iterable[Path]) -> Iterator[None]:
    """Put a link to each target in the workspace while the agent runs. The task's own file of that name wins."""
    links = {workspace / target.name: target for target in targets}
    for link, target in links.items():
        with suppress(FileExistsError):
            link.symlink_to(target)
    try:
        yield
    finally:
        for link, target in links.items():
            with suppress(OSError):
                if link.readlink() == target:
                    link.unlink()
