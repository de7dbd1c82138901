"""Take whole episodes out of a trace folder, beside live gateways.

1. Their ids are listed in journal/. From then on no reader gives them, and no gateway adds to them.
2. The readers' saved index goes. Each file that holds a row of theirs is written again without, as a merge of
   that one file.
3. Rows in a live journal wait until its gateway has rolled it.
4. The list goes. Until then, whoever next deletes or compacts, or the next gateway to start, finishes the work.

A gateway whose disk stalls for over a second as a deletion begins can leave one call behind, which `traces check`
names. A client that later uses a deleted id begins a new episode.
"""

import time
from collections.abc import Callable, Collection
from pathlib import Path

from rolltap.core.disk import names_in, sync
from rolltap.core.errors import describe
from rolltap.traces.store.compact import Compactor
from rolltap.traces.store.index import Index
from rolltap.traces.store.journal_to_parquet import roll_journals
from rolltap.traces.store.other_writers import has_writers, make_writers_reload
from rolltap.traces.store.parquet import hiding_rows
from rolltap.traces.store.saved_index import FOLDER, drop_index
from rolltap.traces.store.tombstones import SUFFIX, read_tombstones, write_tombstones

GRACE_SECONDS = 1.0  # for a row that a gateway had queued just before the list appeared
ROLL_SECONDS = 45.0  # a gateway rolls its journal within 30

_LATER = "it still holds some of their rows, which no reader gives. Run `rolltap traces compact` later"
_DAMAGED = "It may still hold deleted episodes' text. Once it can be read, or is gone, run `rolltap traces compact`"


def delete_episodes(
    folder: Path, episode_ids: Collection[str], waiting: Callable[[], None] = lambda: None
) -> dict[Path, str]:
    """Delete episodes. Returns the files that may still hold some of their rows, and why."""
    if episode_ids:
        write_tombstones(folder / "journal", episode_ids)
    return finish_deleting(folder, ROLL_SECONDS, waiting)


def finish_deleting(folder: Path, seconds: float = 0, waiting: Callable[[], None] = lambda: None) -> dict[Path, str]:
    """Remove the rows of all tombstoned episodes. Returns the files that may still hold some, and why.

    Waits up to `seconds` for gateways to roll their journals, and calls `waiting` once if it has to.
    """
    journals = folder / "journal"
    index = Index(folder)
    compactor = Compactor(folder)
    lists = {name for name in names_in(journals) if name.endswith(SUFFIX)}
    episode_ids = read_tombstones(journals, lists, index.problems)
    if not episode_ids:
        return index.problems
    try:
        drop_index(folder)
    except OSError as error:
        return {folder / FOLDER: f"cannot be removed ({describe(error)}). Delete it, and run `rolltap traces compact`"}
    if has_writers(journals):
        make_writers_reload(journals)
        time.sleep(GRACE_SECONDS)

    clean: set[Path] = set()
    deadline = None
    announced = False
    while True:
        roll_journals(folder)
        holding = {path for path, _ in index.find("episode_id", episode_ids)}
        paths = holding - clean - compactor.problems.keys()
        if not paths:
            break
        progressed = False
        for path in sorted(paths):
            if path.suffix == ".parquet" and compactor.without(path, episode_ids, clean):
                progressed = True
        if progressed:
            continue
        deadline = deadline or time.monotonic() + seconds
        if time.monotonic() >= deadline:
            return dict.fromkeys(paths, _LATER)
        if not announced:
            announced = True
            waiting()
        time.sleep(0.2)

    damaged = hiding_rows(index.problems | compactor.problems)
    # Any other damaged file may become readable again, and would bring rows back: then the tombstones must stay.
    if all(path.suffix == ".damaged" for path in damaged):
        for name in lists:
            if journals / name not in index.problems:
                (journals / name).unlink(missing_ok=True)
        sync(journals)
    return {path: f"{problem}. {_DAMAGED}" for path, problem in damaged.items()}
