"""The runs that a viewer shows, and the one thread that reads their traces."""

import re
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Self, TypeVar

from rolltap.viewer.requests import NotFound
from rolltap.viewer.runs import find_runs
from rolltap.viewer.tokens import Tokenizers
from rolltap.viewer.views import Views

OPEN_FOLDERS = 4  # whose catalogs stay in memory

T = TypeVar("T")


class Library:
    def __init__(self, roots: Sequence[Path], tokenizer: Path | None = None) -> None:
        """Find the runs, of which there may be none yet. Start reading the traces of the one that opens first."""
        self._roots = roots
        self._tokenizers = Tokenizers(tokenizer)
        self._open: dict[Path, Views] = {}  # least recently used first
        self._worker = ThreadPoolExecutor(1, "viewer")  # it alone touches those
        home = self.home()
        if home:
            self._catch_up(self.folder(home), 0)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._worker.shutdown(cancel_futures=True)
        for views in self._open.values():
            views.dataset.close()

    def runs(self) -> dict[str, Path]:
        return find_runs(self._roots)

    def home(self) -> str | None:
        """Name the only run, if there is no other but the earlier ones of its name."""
        names = list(self.runs())
        if names and set(names[1:]) <= set(self.earlier(names[0])):
            return names[0]
        return None

    def earlier(self, name: str) -> list[str]:
        """Name the runs that once had this name."""
        return [other for other in self.runs() if re.fullmatch(rf"{re.escape(name)}\.[0-9]+", other)]

    def folder(self, name: str | None) -> Path:
        folder = self.runs().get(name or "")
        if folder is None:
            raise NotFound(f"there is no run {name}")
        return folder

    def ask(self, folder: Path, work: Callable[[Views], T]) -> Future[T]:
        return self._worker.submit(lambda: work(self._views(folder)))

    def _catch_up(self, folder: Path, seconds: float) -> None:
        """Read a folder in slices, so that requests get their turn. They will meet any error again, and show it."""

        def work(views: Views) -> None:
            if views.dataset.prepare(seconds=seconds):
                with suppress(RuntimeError):  # it is closing
                    self._catch_up(folder, 0.02)
            else:
                views.dataset.save_index()

        self.ask(folder, work)

    def _views(self, folder: Path) -> Views:
        views = self._open.pop(folder, None) or Views(folder, self._tokenizers)
        self._open[folder] = views
        if len(self._open) > OPEN_FOLDERS:
            oldest = next(iter(self._open))
            self._open.pop(oldest).dataset.close()
        return views
