"""Recognise an agent's command as `python SCRIPT`, `python -m MODULE` or `python -c CODE`."""

import os
import re
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Self

_FIND = """
import importlib.util, sys
del sys.path[0]
spec = importlib.util.find_spec(sys.argv[1])
print(spec.origin if spec.has_location else next(iter(spec.submodule_search_locations)))
"""


@dataclass(frozen=True)
class PythonCommand:
    python: Path
    options: tuple[str, ...]
    kind: Literal["script", "-m", "-c"]
    target: str  # the script's path, the module's name or the code
    arguments: tuple[str, ...]

    @classmethod
    def parse(cls, program: Path, arguments: Sequence[str]) -> Self | None:
        """Return None for any other command, and for Python with an option that changes how it finds its program."""
        if not re.fullmatch(r"python[\d.]*", program.name):
            return None
        options, rest = list[str](), list(arguments)
        while rest and re.fullmatch(r"-[uBOsb]+|-[WX].*", rest[0]):
            width = 2 if rest[0] in ("-W", "-X") else 1
            options, rest = options + rest[:width], rest[width:]
        match rest:
            case ["-m", module, *own]:
                return cls(program, tuple(options), "-m", module, tuple(own))
            case ["-c", code, *own]:
                return cls(program, tuple(options), "-c", code, tuple(own))
            case [script, *own] if os.path.isabs(script) and os.path.isfile(script):
                return cls(program, tuple(options), "script", script, tuple(own))
        return None

    def find(self, name: str, env: Mapping[str, str]) -> Path | None:
        """Ask this Python where it would import a top-level module from: a file, or a package's folder."""
        asked = [str(self.python), "-c", _FIND, name]
        found = subprocess.run(asked, env=env, cwd="/", capture_output=True, text=True, check=False).stdout.strip()
        path = Path(found)
        if not path.is_absolute():
            return None
        return path.parent if path.name == "__init__.py" else path
