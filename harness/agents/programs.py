"""Find an agent's program on the host, and all that it needs in order to start in the sandbox."""

import os
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path

from rolltap.core.errors import RolltapError
from rolltap.harness.agents.presets import presets
from rolltap.sandbox.paths import program_paths, search_path


@dataclass(frozen=True)
class Program:
    path: Path
    readable: tuple[Path, ...]
    search_path: str
    """The PATH that it needs in the sandbox."""


def missing(name: str) -> str:
    install = next((preset.install for preset in presets().values() if preset.command[0] == name), None)
    return f"there is no program {name!r}, or it is not executable" + (f". To install it: {install}" if install else "")


def locate(name: str) -> Path | None:
    """Find a program: in the active virtual environment, beside this Python, on the PATH, or on the sandbox's."""
    folders = [str(Path(sys.executable).parent), os.environ.get("PATH", ""), search_path()]
    venv = os.environ.get("VIRTUAL_ENV")
    if venv:
        folders.insert(0, f"{venv}/bin")
    found = shutil.which(name, path=":".join(folders))
    return Path(os.path.abspath(found)) if found else None


def find_program(name: str) -> Program:
    path = locate(name)
    if not path:
        raise RolltapError(f"agent.command: {missing(name)}")
    readable = []
    folders = search_path().split(":")
    node_modules = [parent for parent in path.resolve().parents if parent.name == "node_modules"]
    if node_modules:
        path = path.resolve()  # in the sandbox npm's link would be a plain file, far from the modules that it imports
        readable.append(node_modules[-1])
    is_node = path.name == "node"
    if is_node or _runs_on_node(path):
        node = path if is_node else locate("node")
        if not node:
            raise RolltapError(f"agent.command: {name} needs Node.js, and there is no `node` on the PATH")
        node = node.resolve()
        readable += _node_paths(node)
        folders.insert(1, str(node.parent))
        if is_node:
            path = node
    return Program(path, readable=(*program_paths(path), *readable), search_path=":".join(folders))


def _runs_on_node(program: Path) -> bool:
    with program.open("rb") as file:
        first = file.readline(200)
    return first.startswith(b"#!") and b"node" in first.replace(b"/", b" ").split()


def _node_paths(node: Path) -> list[Path]:
    """conda's build loads shared libraries from its own environment. The official ones are a single file."""
    libraries = node.parent.parent / "lib"
    return [node, libraries] if any(libraries.glob("libnode.so*")) else [node]
