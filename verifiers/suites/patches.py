"""Apply a task's diff with git, away from any repository that an agent has had its hands on."""

import os
import shutil
import subprocess
from pathlib import Path

from rolltap.core.errors import RolltapError
from rolltap.sandbox.paths import scratch_folder
from rolltap.verifiers.workspace import cleared


def git(folder: Path, *arguments: str, stdin: str = "", **variables: str) -> str:
    """Run git without the user's configuration, so that every machine makes the same files. Returns its output."""
    env = {"PATH": os.environ.get("PATH", os.defpath), "GIT_CONFIG_NOSYSTEM": "1", "LC_ALL": "C"}
    env |= {"GIT_CEILING_DIRECTORIES": str(folder.parent), **variables}
    data = stdin.encode(errors="replace")
    done = subprocess.run(["git", *arguments], cwd=folder, env=env, input=data, capture_output=True, check=False)
    if done.returncode:
        raise RolltapError(f"git: {done.stderr.decode(errors='replace').strip()[-300:]}")
    return os.fsdecode(done.stdout)


def apply_over(patch: str, start: Path | None, target: Path, field: str = "test_patch") -> list[str]:
    """Put each file that a diff names in `target`, as the starting file patched. Returns those that then exist."""
    with scratch_folder() as folder:
        try:
            listings = [git(folder, "apply", "--numstat", "-z", *way, stdin=patch) for way in ([], ["--reverse"])]
            paths = sorted({entry.split("\t", 2)[2] for entry in "".join(listings).split("\0") if entry})
            for path in paths:
                if start and os.path.lexists(start / path):
                    shutil.copy2(start / path, cleared(folder, path), follow_symlinks=False)
            git(folder, "apply", "--whitespace=nowarn", stdin=patch)
        except RolltapError as error:
            raise RolltapError(f"{field} does not apply to the starting files: {error}") from error
        for path in paths:
            place = cleared(target, path)
            if os.path.lexists(folder / path):
                shutil.copy2(folder / path, place, follow_symlinks=False)
        return [path for path in paths if (folder / path).is_file()]
