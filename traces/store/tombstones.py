"""Tombstones: lists of the episodes that are being deleted. While a list is in journal/, readers skip its episodes.

So an episode disappears atomically, although its rows are removed from one file after another.
"""

import secrets
from collections.abc import Collection
from pathlib import Path

import msgspec

from rolltap.core.disk import atomic_write, make_private_folders
from rolltap.core.errors import describe
from rolltap.traces.store.journal import format_problem
from rolltap.traces.types import FORMAT_VERSION

SUFFIX = ".delete"


class _Versioned(msgspec.Struct):
    format: int


class _List(_Versioned):
    episode_ids: list[str]


def write_tombstones(journals: Path, episode_ids: Collection[str]) -> None:
    make_private_folders(journals)
    with atomic_write(journals / f"{secrets.token_hex(8)}{SUFFIX}", private=True) as partial:
        partial.write_bytes(msgspec.json.encode(_List(FORMAT_VERSION, sorted(episode_ids))))


def read_tombstones(journals: Path, names: Collection[str], problems: dict[Path, str]) -> set[str]:
    """Read the episode ids of all the lists among these file names."""
    found: set[str] = set()
    for path in (journals / name for name in names if name.endswith(SUFFIX)):
        try:
            content = path.read_bytes()
            if problem := format_problem(msgspec.json.decode(content, type=_Versioned).format):
                problems[path] = f"cannot be read: {problem}"
            else:
                found.update(msgspec.json.decode(content, type=_List).episode_ids)
        except FileNotFoundError:
            continue
        except (OSError, msgspec.DecodeError) as error:
            problems[path] = f"a damaged list of episodes to delete ({describe(error)}). Remove it, and prune again"
    return found
