"""Find the files of a Python agent's project: those that its code imports or names, and no others.

The same folder usually holds the tasks, the reward and the user's keys, so the sandbox is never shown all of it.
"""

import os
import re
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from rolltap.core.errors import RolltapError
from rolltap.harness.agents.python.command import PythonCommand
from rolltap.harness.agents.python.source import Import, Source, read_source
from rolltap.sandbox.paths import always_readable, program_paths

# These may hold tasks and their answers, so each must be named on its own, and not by its folder or a pattern.
_TABLES = (".jsonl", ".csv", ".tsv", ".parquet", ".arrow", ".xlsx", ".gz", ".zip", ".db", ".sqlite")
_CONFIGS = (".yaml", ".yml", ".json", ".toml")
_MAX_CONFIG_BYTES = 1 << 16
_RELATIVE_PATH = re.compile(r"[\w.*][\w.*/ -]{0,200}")


@dataclass
class Project:
    files: set[Path] = field(default_factory=set)
    import_roots: list[Path] = field(default_factory=list)
    """Folders that must be on PYTHONPATH: that of `python -m`, and those of editable installs."""
    own_modules: set[str] = field(default_factory=set)
    preloads: list[str] = field(default_factory=list)
    """The installed modules that it imports as it starts, each as `module` or `module:name`."""
    read_in_place: set[Path] = field(default_factory=set)
    """The files and folders that it opens by a relative path, as if it ran in its own folder."""
    literals: set[str] = field(default_factory=set)

    @property
    def preloads_a_library(self) -> bool:
        return any(re.split("[.:]", name)[0] not in sys.stdlib_module_names for name in self.preloads)


def find_project(command: PythonCommand, folder: Path, env: Mapping[str, str], private: Sequence[Path]) -> Project:
    """Follow the program's imports and file names. `folder` is the config's, and nothing in `private` is taken."""
    return _Finder(command, folder, env, private).find()


class _Finder:
    def __init__(self, command: PythonCommand, folder: Path, env: Mapping[str, str], private: Sequence[Path]) -> None:
        self._command = command
        self._folder = folder.resolve()
        self._env = env
        self._private = [path.resolve() for path in private]
        self._installed = [path.resolve() for path in (*always_readable(), *program_paths(command.python))]
        self._project = Project()
        self._roots: list[Path] = []  # where Python looks before its environment
        self._located: dict[str, Path | None] = {}
        self._sources: dict[Path, Source] = {}
        self._preloading = True

    def find(self) -> Project:
        command, project = self._command, self._project
        if command.kind == "script":
            script = Path(command.target).resolve()
            self._roots = [script.parent]
            self._run(script)
        elif command.kind == "-m":
            self._run_module(command.target)
        else:
            source = read_source(command.target)
            project.literals |= source.literals
            self._follow_first_imports(source, file=None)

        # What may run later must be there too, though it is not preloaded.
        self._preloading = False
        followed: set[Path] = set()
        while pending := sorted(project.files - followed):
            followed.update(pending)
            for file in pending:
                self._follow_the_rest(file)
        self._find_relative_reads()
        return project

    def _run_module(self, module: str) -> None:
        top = module.partition(".")[0]
        candidates = (self._folder, self._folder / "src")
        self._roots = [root for root in candidates if _module_file(root / top) or _has_code(root / top)][:1]
        self._project.import_roots += self._roots
        place = self._locate(top)
        if not place and top not in sys.stdlib_module_names:
            raise RolltapError(f"agent.command: no module {top!r} is in {self._folder}, or installed for its Python")
        if place and not self._is_installed(place):  # an installed agent's own code must run anew in each episode
            self._import(Import(module, "__main__"), file=None)

    def _run(self, file: Path) -> None:
        """Take a Python file, and follow the imports that run with it, in their order."""
        if file not in self._sources and self._take(file) and file.suffix not in (".so", ".pyc"):
            self._sources[file] = read_source(file.read_bytes())
            self._project.literals |= self._sources[file].literals
            self._follow_first_imports(self._sources[file], file)

    def _follow_first_imports(self, source: Source, file: Path | None) -> None:
        for statement in source.first_imports:
            self._import(statement, file)
        if source.affects_imports:
            self._preloading = False

    def _follow_the_rest(self, file: Path) -> None:
        if file.suffix == ".py":
            self._run(file)
        source = self._sources.get(file)
        if source:
            for statement in source.imports:
                self._import(statement, file)
            self._take_named(source.literals - source.keys - source.written, file)
        elif file.suffix in _CONFIGS and file.stat().st_size <= _MAX_CONFIG_BYTES:
            text = file.read_text(errors="replace")
            self._project.literals.add(text)
            self._take_named(set(re.findall(r"[\w./-]+\.\w+", text)), file)
        if file.name == "__init__.py":
            self._take_folder(file.parent)

    def _import(self, statement: Import, file: Path | None) -> None:
        parts = [part for part in (*statement.module.split("."), statement.name) if part]
        if statement.level:
            place = file.parents[statement.level - 1] if file and statement.level <= len(file.parents) else None
        else:
            top, *parts = parts
            place = self._locate(top)
            is_library = self._is_installed(place) if place else top in sys.stdlib_module_names
            if is_library:
                name = f"{statement.module}:{statement.name}".removesuffix(":")
                if self._preloading and name not in self._project.preloads:
                    self._project.preloads.append(name)
                return
            self._project.own_modules.add(top)
        if not place:
            return
        for depth in range(len(parts) + 1):
            module = _module_file(place.joinpath(*parts[:depth]))
            if module:
                self._run(module)

    def _locate(self, name: str) -> Path | None:
        """Find a top-level module, as a path with no suffix."""
        if name not in self._located:
            self._located[name] = self._search(name)
        return self._located[name]

    def _search(self, name: str) -> Path | None:
        for root in self._roots:
            if _module_file(root / name):
                return root / name
        if name in sys.stdlib_module_names:
            return None
        found = self._command.find(name, self._env)
        if found:
            if not self._is_installed(found) and found.parent not in self._project.import_roots:
                self._project.import_roots.append(found.parent)
            return found.with_name(found.name.partition(".")[0])
        if self._command.kind == "-c":  # its neighbours are the workspace's files
            return None
        # A folder with no __init__.py, or a module in a folder that the agent adds to sys.path.
        places = (root / name for root in (*self._roots, self._folder))
        return next((place for place in places if _module_file(place) or _has_code(place)), None)

    def _is_installed(self, path: Path) -> bool:
        return any(map(path.resolve().is_relative_to, self._installed))

    def _take_named(self, literals: set[str], file: Path) -> None:
        """Take what these strings name, counting from the file's folder and each one above it in the project."""
        names = sorted(name for name in literals if _RELATIVE_PATH.fullmatch(name) and "**" not in name)
        bases = [file.parent, *(parent for parent in file.parents[1:] if parent.is_relative_to(self._folder))]
        outermost = bases[-1]
        for base in bases:  # it grows: in HERE / "data" / "orders.csv", a name counts from a named folder
            for name in names:
                is_pattern = "*" in name
                if is_pattern and not re.search(r"\w/|\.\w+$", name):
                    continue
                for found in base.glob(name) if is_pattern else [base / name]:
                    path = Path(os.path.normpath(found))
                    if not path.is_relative_to(outermost) or path in bases or self._is_withheld(path):
                        continue
                    if os.path.isdir(path) and not path.is_symlink():
                        self._take_folder(path)
                        bases.append(path)
                    elif not (is_pattern and path.suffix in (*_TABLES, ".py")):
                        self._take(path)

    def _take_folder(self, folder: Path) -> None:
        for parent, folders, files in os.walk(folder):
            folders[:] = [name for name in folders if not self._is_withheld(Path(parent, name))]
            for name in files:
                if not name.endswith(_TABLES):
                    self._take(Path(parent, name))

    def _take(self, file: Path) -> bool:
        if not os.path.isfile(file) or self._is_withheld(file):
            return False
        self._project.files.add(file)
        return True

    def _is_withheld(self, path: Path) -> bool:
        if not os.path.exists(path):
            return True
        real = path.resolve()
        if any(map(real.is_relative_to, self._private)) or os.path.exists(real / "pyvenv.cfg"):
            return True
        names = [path.name, real.name]
        for root in (self._folder, *self._roots):
            if real.is_relative_to(root):
                names += real.relative_to(root).parts
                break
        return any(name.startswith(".") or name.endswith((".env", "__pycache__", "node_modules")) for name in names)

    def _find_relative_reads(self) -> None:
        def first_parts(paths: set[str]) -> set[str]:
            return {Path(path).parts[0] for path in paths if Path(path).parts and not os.path.isabs(path)}

        read = first_parts({path for source in self._sources.values() for path in source.read})
        written = first_parts({path for source in self._sources.values() for path in source.written})
        for name in read - written:
            # Code that an agent opens by a relative path is its task's, such as solution.py.
            if name != ".." and not name.endswith(".py"):
                places = (root / name for root in (*self._roots, self._folder))
                taken = [place for place in places if any(file.is_relative_to(place) for file in self._project.files)]
                self._project.read_in_place.update(taken[:1])


def _module_file(place: Path) -> Path | None:
    """Find the file of the package or module at a path with no suffix."""
    candidates = [place / "__init__.py", Path(f"{place}.py")]
    if place.name.isidentifier():
        candidates += place.parent.glob(f"{place.name}.*.so")
    return next(filter(os.path.isfile, candidates), None)


def _has_code(folder: Path) -> bool:
    return any(folder.glob("*.py")) or any(folder.glob("*/*.py"))
