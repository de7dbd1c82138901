"""A progress bar for long work, shown on a terminal and absent from a log."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Protocol

from rich.console import Console
from rich.file_proxy import FileProxy
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn


class Advance(Protocol):
    def __call__(self, steps: int = 1) -> None: ...


@contextmanager
def progress_bar(label: str, total: int, completed: int = 0) -> Iterator[Advance]:
    """Show a bar with the time left, and yield the function that advances it. The bar is erased at the end.

    Lines that are printed meanwhile appear above it. Nothing is shown unless stdout is a terminal, or while another
    bar is showing.
    """
    console = Console(soft_wrap=True)
    inside_another_bar = isinstance(sys.stdout, FileProxy)
    if inside_another_bar or not console.is_terminal:
        yield lambda steps=1: None
        return
    bar = Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TimeRemainingColumn(),
        console=console,
        transient=True,
        refresh_per_second=2,
        speed_estimate_period=3600,  # rich's 30 s give no estimate when one step takes longer
        redirect_stderr=sys.stderr.isatty(),  # warnings that go to a file must still go there
    )
    with bar:
        task = bar.add_task(label, total=total, completed=completed)
        yield lambda steps=1: bar.advance(task, steps)
