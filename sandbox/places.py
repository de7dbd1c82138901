"""Where a task's fixed paths can go."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from rolltap.sandbox.base import Command, SandboxError

_KERNEL_FOLDERS = (Path("/proc"), Path("/dev"), Path("/sys"))


def refuse_fixed_paths(command: Command, kind: str) -> None:
    """Raise if a command needs a folder at a fixed path, which this kind of sandbox cannot arrange."""
    paths = [mount.target for mount in command.mounts]
    if command.workdir:
        paths.insert(0, command.workdir)
    if paths:
        raise SandboxError(f"the {kind} sandbox cannot put a folder at {', '.join(paths)}. That needs bubblewrap.")


def misplaced(targets: Sequence[str], needed: Iterable[Path] = ()) -> str | None:
    """Say why folders cannot be mounted at `targets`, if so. None may hide a path that is `needed`.

    Nor may one lie in another: a command could turn the way to the inner one into a link, which root would follow.
    """
    reserved = [*_KERNEL_FOLDERS, *needed]
    paths = [Path(target) for target in targets]
    for index, path in enumerate(paths):
        if path.anchor != "/" or ".." in path.parts or any(map(path.is_relative_to, _KERNEL_FOLDERS)):
            return f"{path} is not an absolute path at which a folder can be put"
        for other in (*reserved, *paths[:index], *paths[index + 1 :]):
            if other.is_relative_to(path):
                return f"a folder at {path} would hide {other}"
    return None


def around(path: Path, targets: Sequence[Path]) -> Iterator[Path]:
    """Split a host's path into parts that leave room for the targets: nothing can be made in a read-only folder."""
    if not any(target.is_relative_to(path) for target in targets):
        yield path
    elif path not in targets and path.is_dir():
        for child in sorted(path.iterdir()):
            if child.exists():
                yield from around(child, targets)
