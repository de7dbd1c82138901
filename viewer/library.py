"""The runs that a viewer shows, and the one thread that reads their traces."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Self, TypeVar

from rolltap.core.errors import RolltapError
from rolltap.traces.query.dataset import Dataset
from rolltap.viewer.runs import find_runs
from rolltap.viewer.tokens import Tokenizers
from rolltap.viewer.views import NotFound, Views

OPEN_FOLDERS = 4  # whose catalogs stay in memory

T = TypeVar("T")


class Library:
    def __init__(self, roots: Sequence[Path], tokenizer: Path | None = None) -> None:
        """Find the runs. If there is only one, start reading its traces at once."""
        self._roots = roots
        runs = self.runs()
        if not runs:
            raise RolltapError(f"{roots[0]} is not a trace folder or a run's, and holds none")
        self._tokenizers = Tokenizers(tokenizer)
        self._open: dict[Path, Views] = {}  # least recently used first
        self._worker = ThreadPoolExecutor(1, "viewer")  # it alone touches those
        if len(runs) == 1:
            self._catch_up(next(iter(runs.values())), 0)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._worker.shutdown(cancel_futures=True)
        for views in self._open.values():
            views.dataset.close()

    def runs(self) -> dict[str, Path]:
        return find_runs(self._roots)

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

        self.ask(folder, work)

    def _views(self, folder: Path) -> Views:
        views = self._open.pop(folder, None) or Views(Dataset(folder), self._tokenizers)
        self._open[folder] = views
        if len(self._open) > OPEN_FOLDERS:
            oldest = next(iter(self._open))
            self._open.pop(oldest).dataset.close()
        return views
