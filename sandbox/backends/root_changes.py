"""Decide which of an agent's changes to an image may reach its tests.

The agent is root in its container, so it could replace the shell or the Python that runs the tests. These rules catch
the plain ways. A library that the tests import, and that the agent may upgrade, can still be forged.
"""

import re
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import PurePosixPath

_PROGRAMS = re.compile(r"/(s?bin|lib(32|64|exec)?|envs|\w*conda\d?)(/|$)|^/etc/alternatives/(python|sh|awk)")
_DATA = re.compile(r"/(var|tmp|run)(/|$)")
_PACKAGES = re.compile(r"(?P<folder>.*/(site|dist)-packages)/(?P<top>[^/]+)")
_STDLIB = re.compile(r".*/lib(64)?/python\d[\d.]*(?=/|zip$)")
_RUNNER = re.compile(r"(_?pytest|pluggy|iniconfig|py)($|\.|-\d)")
_RUNS_TESTS = re.compile(r"(python[\d.]*|py\.?test|(ba|da)?sh|env)")
_COMPILED = re.compile(r"/__pycache__(/|$)")
_AT_START = re.compile(r"(site|user)customize(\..*)?|.*\._pth")
_SETTINGS = re.compile(r"conftest\.py|\.?pytest\.(ini|toml)|tox\.ini|setup\.cfg|pyproject\.toml")
_AGENTS_OWN = re.compile(r"/root/(\.|tmp(/|$))")
_ENGINES_OWN = ("/etc", "/etc/group", "/etc/mtab", "/dev", "/proc", "/sys", "/run", "/tmp", "/var/tmp", "/root")


@dataclass
class RootChanges:
    """What was added (A), changed (C) and deleted (D) outside the mounted folders."""

    kinds: dict[str, str] = field(default_factory=dict)
    mount_points: set[str] = field(default_factory=set)

    def add(self, diff: str, mount_points: Iterable[str]) -> None:
        """Take in what the engine's `diff` printed for one more container, which began where the last one ended."""
        self.mount_points.update(mount_points)
        found: dict[str, str] = {}
        for kind, path in re.findall(r"(?m)^([ACD]) (/.*)$", diff):
            if found.get(path, "A") == "A":  # a file's name may hold a line that calls an old path new
                found[path] = kind
        for path, kind in found.items():
            if self.kinds.get(path) != "A":
                self.kinds[path] = "C" if path in self.kinds and kind == "A" else kind

    @property
    def ends(self) -> dict[str, str]:
        """The changes themselves, without the folders that lead to them and what the engine made."""
        parents = {path.rpartition("/")[0] for path in self.kinds}
        return {
            path: kind
            for path, kind in self.kinds.items()
            if path not in parents and path not in self.mount_points and not (path in _ENGINES_OWN and kind != "D")
        }

    @property
    def beyond_agents_own(self) -> bool:
        """Whether there is more than the settings and logs that an agent's program keeps in its home."""
        return any(not _AGENTS_OWN.match(path) for path in self.ends)

    def replaced_program(self, search_path: Collection[str], allowed: Callable[[str], bool]) -> str | None:
        """Find a change to the image's own programs or libraries. With one, the tests can trust none of the root."""
        upgraded = {
            package["folder"]
            for path, kind in self.kinds.items()
            if kind == "D" and path.endswith((".dist-info", ".egg-info")) and (package := _PACKAGES.fullmatch(path))
        }
        for path, kind in sorted(self.ends.items()):
            name = PurePosixPath(path).name
            if path == "/etc/ld.so.preload" or "/.wh." in path:  # in a snapshot, the latter deletes a file
                return path
            if kind == "A" or _COMPILED.search(path):
                continue
            package = _PACKAGES.match(path)
            if package and _RUNNER.match(package["top"]):
                return path
            if package and package["folder"] in upgraded:
                continue
            if allowed(path) and not _RUNS_TESTS.fullmatch(name):
                continue
            leads_to_programs = any(PurePosixPath(folder).is_relative_to(path) for folder in search_path)
            if leads_to_programs or (_PROGRAMS.search(path) and not _DATA.match(path)):
                return path
        return None

    def in_the_way(self, targets: Iterable[str]) -> str | None:
        """Find a change at or above a mount's target. If it is a link, the folder would be mounted elsewhere."""
        ends = self.ends
        for target in map(PurePosixPath, targets):
            for path in map(str, (target, *target.parents)):
                if path in ends:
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
