"""Decide which of an agent's changes to an image may reach its tests.

The agent is root in its container, so it could replace the shell or the Python that runs the tests. These rules catch
the plain ways. A library that the tests import, and that the agent may upgrade, can still be forged.

What the tests get depends on what the agent did:
- If it installs a package, upgrades one with apt, pip or conda, or edits data or settings, they get the change.
- If it adds what would be loaded unasked, they get all but those files. Examples are `sitecustomize`, a `.pth` file
  that runs code, a pytest plugin, a new `python` on the PATH, and a second `grep`.
- If it changes pytest, or edits a program or library of the image's that neither the instruction nor `allowed` names,
  they get the workspace and its servers.
- If it leaves the tests unable to start, they get the workspace alone.
"""

import re
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import PurePosixPath

from rolltap.sandbox.backends.upgrades import MANIFEST

_PROGRAMS = re.compile(r"/(s?bin|lib(32|64|exec)?|envs|\w*conda\d?)(/|$)|^/etc/alternatives/(python|sh|awk)")
_DATA = re.compile(r"/(var|tmp|run)(/|$)|.*(\.cache|/locale-archive)$")  # installers write the latter anew
_PROJECTS = re.compile(r"/(srv|home|root|app|data|mnt|etc(?!/alternatives))/")
_TOOLCHAIN = re.compile(r"/(\.\w+|\w*envs?|\w*conda\d?|python[\d.]*|py\.?test|activate)(/|$)")
_PACKAGES = re.compile(r"(?P<folder>.*/(site|dist)-packages)/(?P<top>[^/]+)")
_STDLIB = re.compile(r".*/lib(64)?/python\d[\d.]*(?=/|zip$)")
_RUNNER = re.compile(r"(_?pytest|pluggy|iniconfig|py)($|\.|-\d)")
_RUNS_TESTS = re.compile(r"(python[\d.]*|py\.?test|(ba|da)?sh|env)")
_COMPILED = re.compile(r"/__pycache__(/|$)")
_AT_START = re.compile(r"(site|user)customize(\..*)?|.*\._pth")
_SETTINGS = re.compile(r"conftest\.py|\.?pytest\.(ini|toml)|tox\.ini|setup\.cfg|pyproject\.toml")
_AGENTS_OWN = re.compile(r"/root/(\.|tmp(/|$))")
_ENGINES_OWN = re.compile(r"/(etc(/group|/hosts|/mtab)?|dev|proc|sys|run|tmp|var/tmp|root)")


@dataclass
class RootChanges:
    """What was added (A), changed (C) and deleted (D) outside the mounted folders."""

    kinds: dict[str, str] = field(default_factory=dict)
    mount_points: set[str] = field(default_factory=set)
    folders: set[str] = field(default_factory=set)
    """The paths that are known to be folders. Podman calls one changed if a file has come and gone in it."""

    def add(self, diff: str, mount_points: Iterable[str], is_folder: Callable[[str], bool] = lambda _: False) -> None:
        """Take in what the engine's `diff` printed for one more container, which began where the last one ended."""
        self.mount_points.update(mount_points)
        found: dict[str, str] = {}
        for kind, path in re.findall(r"(?m)^([ACD]) (/.*)$", diff):
            if found.get(path, "A") == "A":  # a file's name may hold a line that calls an old path new
                found[path] = kind
        for path, kind in found.items():
            if self.kinds.get(path) != "A":
                self.kinds[path] = "C" if path in self.kinds and kind == "A" else kind
        self.folders.difference_update(found)
        self.folders.update(path for path in self.ends if path in found and is_folder(path))

    @property
    def ends(self) -> dict[str, str]:
        """The changes themselves, without the folders that lead to them and what the engine made."""
        parents = {path.rpartition("/")[0] for path in self.kinds}
        return {
            path: kind
            for path, kind in self.kinds.items()
            if path not in parents and path not in self.mount_points
            if kind == "D" or not _ENGINES_OWN.fullmatch(path)
        }

    @property
    def beyond_agents_own(self) -> bool:
        """Whether there is more than the settings and logs that an agent's program keeps in its home."""
        return any(not _AGENTS_OWN.match(path) for path in self.ends)

    def replaced_program(
        self, search_path: Collection[str], allowed: Callable[[str], bool], upgraded_files: Collection[str] = ()
    ) -> str | None:
        """Find a change to the image's own programs or libraries. With one, the tests can trust none of the root."""
        upgraded_folders = set()
        for path, kind in self.kinds.items():
            package = _PACKAGES.fullmatch(path)
            if package and kind == "D" and path.endswith((".dist-info", ".egg-info")):
                upgraded_folders.add(package["folder"])

        files = self.ends.keys() - self.folders
        for path, kind in sorted(self.kinds.items()):
            parent, _, name = path.rpartition("/")
            if path not in files and not parent.endswith(("/bin", "/sbin")):  # there, a folder takes a program's place
                continue
            if path == "/etc/ld.so.preload" or "/.wh." in path:  # in a snapshot, the latter deletes a file
                return path
            if kind == "A" or _COMPILED.search(path):
                continue
            package = _PACKAGES.match(path)
            if package and _RUNNER.match(package["top"]):
                return path
            if path in upgraded_files or MANIFEST.fullmatch(path):
                continue
            if package and package["folder"] in upgraded_folders:
                continue
            if allowed(path) and not _RUNS_TESTS.fullmatch(name):
                continue
            if _is_program(path, search_path):
                return path
        return None

    def in_the_way(self, targets: Iterable[str]) -> str | None:
        """Find a change at or above a mount's target. If it is a link, the folder would be mounted elsewhere."""
        ends = self.ends
        for target in map(PurePosixPath, targets):
            for path in map(str, (target, *target.parents)):
                if path in ends and path not in self.folders:
                    return path
        return None

    def loaded_unasked(self, programs: Collection[str], search_path: Collection[str], workdir: str) -> Iterator[str]:
        """Yield the new paths that Python, pytest or a shell would load in place of, or before, the image's own.

        A .pth file or an entry_points.txt is listed in any case, and need only go if it runs code or names a plugin.
        """
        for path, kind in self.kinds.items():
            if kind != "D" and self._is_loaded_unasked(PurePosixPath(path), programs, search_path, workdir):
                yield path

    def _is_loaded_unasked(
        self, path: PurePosixPath, programs: Collection[str], search_path: Collection[str], workdir: str
    ) -> bool:
        text, folder = str(path), str(path.parent)
        if path.suffix == ".pyc" and path.parent.name == "__pycache__" and not self._is_new(str(path.parent.parent)):
            return True
        if not self._is_new(text) or _COMPILED.search(text):
            return False
        if _SETTINGS.fullmatch(path.name):
            return PurePosixPath(workdir).is_relative_to(folder)
        if folder in search_path or (path.parent.name in ("bin", "sbin") and not self._is_new(folder)):
            return path.name in programs or path.name == "pyvenv.cfg" or bool(_RUNS_TESTS.fullmatch(path.name))
        if path.name == "pyvenv.cfg":
            return not self._is_new(folder)
        package = _PACKAGES.match(text)
        if not package:
            stdlib = _STDLIB.match(text)
            is_package_folder = path.name.endswith("-packages")
            return bool(stdlib and not is_package_folder and (path.suffix == ".zip" or not self._is_new(stdlib[0])))
        if self._is_new(f"{package['folder'].rpartition('/lib')[0]}/pyvenv.cfg") and self._is_new(package["folder"]):
            return False  # the agent's own virtual environment
        if _RUNNER.match(package["top"]) or _AT_START.fullmatch(package["top"]):
            return True
        return package["top"].endswith(".pth") or path.name == "entry_points.txt"

    def _is_new(self, path: str) -> bool:
        return self.kinds.get(path) == "A"


def _is_program(path: str, search_path: Collection[str]) -> bool:
    """Tell whether a path is, or leads to, an installed program or library. A project's own bin and lib are not."""
    on_search_path = [PurePosixPath(folder) for folder in search_path]
    if any(folder.is_relative_to(path) for folder in on_search_path):
        return True
    if _DATA.match(path) or not _PROGRAMS.search(path):
        return False
    if not _PROJECTS.match(path) or _TOOLCHAIN.search(path):
        return True
    prefixes = [folder.parent for folder in on_search_path if len(folder.parts) > 2]
    return any(PurePosixPath(path).is_relative_to(prefix) for prefix in prefixes)
