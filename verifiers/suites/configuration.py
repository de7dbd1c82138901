"""Put pytest's part of a shared settings file back as it was, and keep the agent's edits to the rest."""

import re
import tomllib
from contextlib import suppress

SHARED = ("pyproject.toml", "tox.ini", "setup.cfg")
_PYTEST_HEADER = re.compile(r"\[\s*(tool\.pytest\b|(tool:)?pytest\s*\])")


def with_settings_of(name: str, original: str, edited: str) -> str:
    """Return the edited file, with pytest's sections as they are in the original."""
    toml = name.endswith(".toml")
    edited_rest, edited_pytest = _split(edited, toml)
    _, original_pytest = _split(original, toml)
    spliced = f"{edited_rest}\n{original_pytest}"
    if not toml:
        return edited if edited_pytest == original_pytest else spliced
    for text in (edited, spliced):  # TOML has many ways to spell a table, so the parser has the last word
        with suppress(ValueError, AttributeError, RecursionError):
            if _table(text) == _table(original):
                return text
    return original


def _table(text: str) -> object:
    return tomllib.loads(text).get("tool", {}).get("pytest")


def _split(text: str, toml: bool) -> tuple[str, str]:
    """Split a file into its other sections, and pytest's."""
    header = r"\s*\[[\w\s.\"'\[-]+\]+\s*(#.*)?$" if toml else r"\[.*\]\s*([#;].*)?$"
    other_lines: list[str] = []
    pytest_lines: list[str] = []
    current = other_lines
    for line in text.splitlines(keepends=True):
        if re.match(header, line.rstrip()):
            current = pytest_lines if _PYTEST_HEADER.match(line.lstrip()) else other_lines
        current.append(line)
    return "".join(other_lines), "".join(pytest_lines)
