"""Find and read a config file, and apply `key.path=value` overrides to it."""

import re
import tomllib
from importlib.resources import files
from pathlib import Path
from typing import Any

from rolltap.core.errors import RolltapError
from rolltap.core.user_files import read_text

_BACKSLASH = "To keep a backslash, put the text in single quotes."


def find_config(name: str) -> Path:
    """Find a file, or a config that ships with rolltap. `cpu`, `cpu.toml` and `configs/cpu.toml` name the same one."""
    if Path(name).is_file():
        return Path(name)
    folder = Path(str(files("rolltap.configs")))
    shipped = {path.stem: path for path in folder.glob("*.toml")}
    if found := shipped.get(name.removeprefix("configs/").removesuffix(".toml")):
        return found
    raise RolltapError(f"there is no config file {name}. Those that ship with rolltap: {', '.join(sorted(shipped))}")


def read_config(path: Path) -> dict[str, Any]:
    text = read_text(path)
    try:
        config = tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        number = re.search(r"at line (\d+)", str(error))
        line = text.split("\n")[int(number[1]) - 1] if number else text.rstrip().rpartition("\n")[2]
        advice = f". {_BACKSLASH}" if "\\" in line else ""
        raise RolltapError(f"{path}: {error}, in {line[:200]!r}{advice}") from error
    _refuse_lost_backslashes(config, path, keys=())
    return config


def _refuse_lost_backslashes(value: Any, path: Path, keys: tuple[str, ...]) -> None:
    r"""Refuse a backspace or a form feed, which is what double quotes make of `\boxed` and `\frac`."""
    if isinstance(value, dict):
        for key, item in value.items():
            _refuse_lost_backslashes(item, path, (*keys, key))
    elif isinstance(value, list):
        for item in value:
            _refuse_lost_backslashes(item, path, keys)
    elif isinstance(value, str) and re.search("[\b\f][a-z]", value):
        raise RolltapError(f"{path}: {'.'.join(keys)}: its \\b or \\f is read as a control character. {_BACKSLASH}")


def apply_override(override: str, data: dict[str, Any]) -> None:
    key, equals, text = override.partition("=")
    if not (key and equals):
        raise RolltapError(f"an override is written key.path=value, not {override!r}")
    *sections, last = key.split(".")
    for section in sections:
        data = data.setdefault(section, {})
        if not isinstance(data, dict):
            raise RolltapError(f"{key}: {section} is a value, not a section")
    # Settings read numbers and booleans from text, so only lists, tables and quoted text need parsing.
    if not text.startswith(("[", "{", '"', "'")):
        data[last] = text
        return
    try:
        data[last] = tomllib.loads(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError as error:
        raise RolltapError(f"{key}: {text} is not a TOML value") from error
