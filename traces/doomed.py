"""The list of episodes that a deletion has begun on. While it lies in journal/, rolltap's readers pass over them all.

So an episode goes whole and at one moment, although its rows leave one file after another.
"""

import secrets
from collections.abc import Collection
from pathlib import Path

import msgspec

from rolltap.traces.disk import appearing_whole
from rolltap.traces.errors import describe
from rolltap.traces.journal import check_version
from rolltap.traces.types import FORMAT_VERSION

SUFFIX = ".delete"


class _List(msgspec.Struct):
    format: int
    episode_ids: list[str]


def doom(journals: Path, episode_ids: Collection[str]) -> None:
    journals.mkdir(exist_ok=True)
    with appearing_whole(journals / f"{secrets.token_hex(8)}{SUFFIX}") as partial:
        partial.write_bytes(msgspec.json.encode(_List(FORMAT_VERSION, sorted(episode_ids))))


def doomed_episodes(journals: Path, names: Collection[str], problems: dict[Path, str]) -> set[str]:
    found: set[str] = set()
    for path in (journals / name for name in names if name.endswith(SUFFIX)):
        try:
            listed = msgspec.json.decode(path.read_bytes(), type=_List)
        except FileNotFoundError:
            continue
        except (OSError, msgspec.DecodeError) as error:
            problems[path] = f"a damaged list of episodes to delete ({describe(error)}). Remove it, and prune again"
            continue
        check_version(listed.format, str(path))
        found.update(listed.episode_ids)
    return found
