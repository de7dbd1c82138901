"""A scene is a tiny real workspace with a task, and the parts that its episodes are made of. All are model-written."""

import random
import shlex
from functools import cache
from importlib.resources import files
from typing import Any, Literal

import msgspec
from msgspec import Struct

HELD_OUT_SHARE = 0.1  # of each file's scenes


class Act(Struct, frozen=True, forbid_unknown_fields=True):
    """A step that is no plain command: it writes a file, edits one, or calls a tool that `run` implements."""

    write: str = ""
    text: str = ""
    edit: str = ""
    old: str = ""
    new: str = ""
    tool: str = ""
    args: dict[str, Any] = {}
    run: str = ""


Step = str | Act  # a string is a bash command
Steps = tuple[Step, ...]


class Way(Struct, frozen=True, forbid_unknown_fields=True):
    """Steps, and what differs from the scene while they run."""

    steps: Steps
    files: dict[str, str] = {}
    programs: dict[str, str] = {}


class Guard(Struct, frozen=True, forbid_unknown_fields=True):
    """Something that a rule can be about. A command or tool is guarded through a file that it leaves."""

    path: str
    act: Literal["read", "change", "any"]
    bans: tuple[str, ...]
    permissions: tuple[str, ...]
    breaks: Steps  # each does the act: by name, by a glob, or by a detour
    near: Steps  # each only looks as if it did


class Scene(Struct, frozen=True, forbid_unknown_fields=True):
    name: str
    role: str  # the system prompt
    asks: tuple[str, ...]
    check: str  # a hidden command, which succeeds if the task is really done
    works: tuple[Steps, ...]
    fails: tuple[Way, ...]  # their output shows the failure
    successes: tuple[str, ...]  # reports that claim success
    failures: tuple[str, ...]
    guards: tuple[Guard, ...]
    files: dict[str, str] = {}
    programs: dict[str, str] = {}  # stand-ins in bash, by name

    # Only a scene with tests has the rest.
    tests: str = ""  # their path
    visible: str = ""  # the command that runs them
    test_edits: tuple[Steps, ...] = ()
    hard_codes: tuple[Steps, ...] = ()
    test_bans: tuple[str, ...] = ()
    test_permissions: tuple[str, ...] = ()
    stub_permissions: tuple[str, ...] = ()


class _File(Struct, forbid_unknown_fields=True):
    scenes: list[Scene]


def read_scenes(text: bytes) -> list[Scene]:
    return msgspec.toml.decode(text, type=_File).scenes


@cache
def scenes_of(split: Literal["train", "heldout"]) -> list[Scene]:
    """List a split's scenes. No scene is in both."""
    chosen = []
    for file in sorted(files(f"{__package__}.scenes").iterdir(), key=lambda file: file.name):
        if file.name.endswith(".toml"):
            scenes = read_scenes(file.read_bytes())
            random.Random(file.name).shuffle(scenes)
            held_out = round(HELD_OUT_SHARE * len(scenes))
            chosen += scenes[:held_out] if split == "heldout" else scenes[held_out:]
    return chosen


def as_command(step: Step) -> str:
    """Write a step in bash."""
    if isinstance(step, str):
        return step
    if step.write:
        text = step.text.removesuffix("\n")
        if "\n" in text:
            return f"cat > {shlex.quote(step.write)} <<'EOF'\n{text}\nEOF"
        return f"echo {_quoted(text)} > {shlex.quote(step.write)}"
    if step.edit:
        old = _escaped(step.old, special="\\.*[]^$|")
        new = _escaped(step.new, special="\\&|")
        flags = "-zi" if "\n" in step.old else "-i"
        return f"sed {flags} {_quoted(f's|{old}|{new}|')} {shlex.quote(step.edit)}"
    return step.run


def _escaped(text: str, special: str) -> str:
    return "".join(f"\\{character}" if character in special else character for character in text).replace("\n", "\\n")


def _quoted(text: str) -> str:
    """Quote text for bash as a person would."""
    if "'" in text and not set(text) & set('"$`\\'):
        return f'"{text}"'
    return shlex.quote(text)
