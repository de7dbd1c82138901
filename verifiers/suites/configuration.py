"""Put pytest's part of a shared settings file back as it was, and keep the agent's edits to the rest."""

import re
import tomllib
from contextlib import suppress

SHARED = ("pyproject.toml", "tox.ini", "setup.cfg")
_OURS = re.compile(r"\[\s*(tool\.pytest\b|(tool:)?pytest\s*\])")


def with_settings_of(name: str, original: str, edited: str) -> str:
    toml = name.endswith(".toml")
    theirs, ours = _split(edited, toml)[0], _split(original, toml)[1]
    spliced = f"{theirs}\n{ours}"
    if not toml:
        return edited if _split(edited, toml)[1] == ours else spliced
    for text in (edited, spliced):  # TOML has many ways to spell a table, so the parser has the last word
        with suppress(ValueError, AttributeError, RecursionError):
            if _table(text) == _table(original):
                return text
    return original


def _table(text: str) -> object:
    return tomllib.loads(text).get("tool", {}).get("pytest")


def _split(text: str, toml: bool) -> tuple[str, str]:
    """The other sections, and pytest's."""
    parts: dict[bool, list[str]] = {False: [], True: []}
    ours = False
    for line in text.splitlines(keepends=True):
        if re.match(r"\s*\[[\w\s.\"'\[-]+\]+\s*(#.*)?$" if toml else r"\[.*\]\s*([#;].*)?$", line.rstrip()):
            ours = bool(_OURS.match(line.lstrip()))
        parts[ours].append(line)
    return "".join(parts[False]), "".join(parts[True])
