"""The record of a search: every edit that was proposed, what came of it, and the config that the kept ones make."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec
import tomli_w
from msgspec import Struct
from msgspec.structs import replace

from rolltap.core.disk import atomic_write
from rolltap.core.errors import RolltapError
from rolltap.core.figures import Figure
from rolltap.core.settings import validated
from rolltap.core.versioned import read_versioned
from rolltap.harness.agents.base import AgentSettings
from rolltap.orchestrator.config import Config, load_config
from rolltap.orchestrator.secrets import stored_settings
from rolltap.orchestrator.sections import Editable

FORMAT = 1
LOG = "edits.json"
HARNESS = "harness.toml"


class Edit(Struct, frozen=True):
    key: Editable
    value: Any = None  # examples are added, and anything else is set. None: the proposer gave nothing usable
    kept: bool = False
    reason: str = ""
    search: Figure | None = None  # its gain on the searched tasks
    validation: Figure | None = None  # and on the validation tasks
    undone: bool = False


class _Log(Struct):
    format: int
    edits: list[Edit]


def value_of(agent: AgentSettings, key: Editable) -> Any:
    section, _, name = key.rpartition(".")
    return getattr(agent.prompts if section else agent, name)


def edited(agent: AgentSettings, key: Editable, value: Any) -> AgentSettings:
    """Apply an edit to an agent's settings. Examples are added, and anything else is set."""
    section, _, name = key.rpartition(".")
    if name == "examples":
        value = [*agent.prompts.examples, *value]
    data = agent.model_dump()
    table = data[section] if section else data
    table[name] = value
    return validated(AgentSettings, data, "agent")


def save(folder: Path, config: Config, edits: list[Edit]) -> None:
    """Write the log of edits, and the config that the kept ones make. `config` is what the search began with."""
    agent = config.agent
    for edit in edits:
        if edit.kept and not edit.undone:
            agent = edited(agent, edit.key, edit.value)
    evolved = config.model_copy(update={"agent": agent, "name": f"{config.name}-evolved"})
    with atomic_write(folder / LOG) as partial:
        partial.write_bytes(msgspec.json.format(msgspec.json.encode(_Log(FORMAT, edits))))
    with atomic_write(folder / HARNESS) as partial:
        partial.write_text(tomli_w.dumps(stored_settings(evolved)), encoding="utf-8")


def read(folder: Path) -> list[Edit]:
    path = folder / LOG
    if not path.is_file():
        raise RolltapError(f"{folder} is not a run of `rolltap evolve`: it has no {LOG}")
    return read_versioned(path, _Log, FORMAT).edits


def mark(folder: Path, numbers: dict[int, bool]) -> None:
    """Undo the edits that are given True, and restore the others. Nothing is erased."""
    edits = read(folder)
    for number, undone in numbers.items():
        if not (1 <= number <= len(edits) and edits[number - 1].kept):
            kept = ", ".join(str(at) for at, edit in enumerate(edits, 1) if edit.kept) or "none"
            raise RolltapError(f"edit {number} is not one that was kept. Those are: {kept}")
        edits[number - 1] = replace(edits[number - 1], undone=undone)
    save(folder, load_config(str(folder / "config.toml")), edits)


def lines(number: int, edit: Edit) -> Iterator[str]:
    state = "kept" if edit.kept else "rejected"
    if edit.undone:
        state = "undone"
    if edit.reason:
        state += f", since {edit.reason}"
    yield f"edit {number}, agent.{edit.key}: {state}"
    if edit.value is not None:
        verb = "add" if edit.key == "prompts.examples" else "set"
        yield f"  {verb} {msgspec.json.encode(edit.value).decode()}"
    for name, gain in (("search", edit.search), ("validation", edit.validation)):
        if gain:
            yield f"  gain on {gain.n} {name} tasks: {gain}"
