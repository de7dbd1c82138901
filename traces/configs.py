"""Find and read a config file, and apply `key.path=value` overrides to it."""

import tomllib
from importlib.resources import files
from pathlib import Path
from typing import Any

from rolltap.traces.errors import RolltapError
from rolltap.traces.files import read_text


def find_config(name: str) -> Path:
    """A file, or a config that ships with rolltap: `cpu`, `cpu.toml` and `configs/cpu.toml` all name the same."""
    if Path(name).is_file():
        return Path(name)
    shipped = {path.stem: path for path in Path(str(files("rolltap.configs"))).glob("*.toml")}
    if found := shipped.get(name.removeprefix("configs/").removesuffix(".toml")):
        return found
    raise RolltapError(f"there is no config file {name}. Those that ship with rolltap: {', '.join(sorted(shipped))}")


def read_config(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(read_text(path))
    except tomllib.TOMLDecodeError as error:
        raise RolltapError(f"{path}: {error}") from error


def apply_override(override: str, data: dict[str, Any]) -> None:
    key, equals, text = override.partition("=")
    if not (key and equals):
        raise RolltapError(f"an override is written key.path=value, not {override!r}")
    *sections, last = key.split(".")
    for section in sections:
        if not isinstance(data := data.setdefault(section, {}), dict):
            raise RolltapError(f"{key}: {section} is a value, not a section")
    # Settings read numbers and booleans from text, so only lists, tables and quoted text need parsing.
    try:
        data[last] = tomllib.loads(f"value = {text}")["value"] if text.startswith(tuple("[{\"'")) else text
    except tomllib.TOMLDecodeError as error:
        raise RolltapError(f"{key}: {text} is not a TOML value") from error
