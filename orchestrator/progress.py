"""What a run shows while it goes on."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.file_proxy import FileProxy
from rich.progress import MofNCompleteColumn, Progress


@contextmanager
def counting(label: str, total: int) -> Iterator[Callable[[], None]]:
    """A bar that vanishes when it is full. There is none unless the output is a terminal, and no other is shown."""
    console = Console()
    columns = (*Progress.get_default_columns()[:2], MofNCompleteColumn())
    with Progress(
        *columns,
        console=console,
        transient=True,
        refresh_per_second=2,
        disable=not console.is_terminal or isinstance(sys.stdout, FileProxy),
    ) as bar:
        task = bar.add_task(label, total=total)
        yield lambda: bar.advance(task)
