"""Where a task's fixed paths can go."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from rolltap.sandbox.base import Command, SandboxError

_KERNELS = (Path("/proc"), Path("/dev"), Path("/sys"))


def refuse_fixed_paths(command: Command, kind: str) -> None:
    if paths := [*filter(None, [command.workdir]), *(mount.target for mount in command.mounts)]:
        raise SandboxError(f"the {kind} sandbox cannot put a folder at {', '.join(paths)}. That needs bubblewrap.")


def misplaced(targets: Sequence[str], needed: Iterable[Path] = ()) -> str | None:
    """None may lie in another: a command could turn the way to the inner one into a link, which root would follow."""
    others = [*_KERNELS, *needed]
    for index, path in enumerate(map(Path, targets)):
        if path.anchor != "/" or ".." in path.parts or any(map(path.is_relative_to, _KERNELS)):
            return f"{path} is not an absolute path at which a folder can be put"
        for other in (*others, *map(Path, [*targets[:index], *targets[index + 1 :]])):
            if other.is_relative_to(path):
                return f"a folder at {path} would hide {other}"
    return None


def around(path: Path, targets: Sequence[Path]) -> Iterator[Path]:
    """The host's `path`, in parts that leave room for the targets: nothing can be made in a read-only folder."""
    if not any(target.is_relative_to(path) for target in targets):
        yield path
    elif path not in targets and path.is_dir():
        for child in sorted(path.iterdir()):
            if child.exists():
                yield from around(child, targets)
