"""Show how far long work has come: a bar on a terminal, and an occasional line in a log or notebook."""

import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar

from rich.console import Console
from rich.file_proxy import FileProxy
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn
from rich.table import Column

from rolltap.core.terminal import say

# A log gets a line for each tenth of the work, within these bounds on the seconds between lines.
SHORTEST_SILENCE = 30
LONGEST_SILENCE = 600

_enclosing: ContextVar["Tracker | None"] = ContextVar("enclosing", default=None)


class Tracker:
    """Counts finished units of work, such as steps or episodes, and estimates the time left."""

    def __init__(self, label: str, total: int, done: int, bars: Progress | None, logs: bool) -> None:
        self.bars = bars
        self._label = label
        self._total = total
        self._logs = logs
        self._done = self._done_at_start = self._done_at_line = done
        self._started = self._last_line = time.monotonic()
        if bars:
            self._bar = bars.add_task(label, total=total, completed=done, left="", status="")

    def advance(self, status: str = "") -> None:
        """Count one more unit. `status` holds its numbers, which are shown until the next one."""
        self._done += 1
        now = time.monotonic()
        left = self._time_left(now)
        if self.bars:
            self.bars.update(self._bar, completed=self._done, left=left, status=status)
        elif self._logs and self._line_is_due(now, status):
            self._last_line = now
            self._done_at_line = self._done
            parts = [f"{self._label} {self._done}/{self._total}", left, status]
            say("  ".join(filter(None, parts)))

    def close(self) -> None:
        if self.bars:
            self.bars.remove_task(self._bar)
        self.bars = None
        self._logs = False

    def _time_left(self, now: float) -> str:
        if self._done >= self._total:
            return ""
        seconds_each = (now - self._started) / (self._done - self._done_at_start)
        return f"{duration(seconds_each * (self._total - self._done))} left"

    def _line_is_due(self, now: float, status: str) -> bool:
        if status and self._done in (self._done_at_start + 1, self._total):  # the first and last numbers always show
            return True
        silence = now - self._last_line
        another_tenth = self._done - self._done_at_line >= self._total / 10
        return silence >= (SHORTEST_SILENCE if another_tenth else LONGEST_SILENCE)


@contextmanager
def progress(label: str, total: int, done: int = 0) -> Iterator[Tracker]:
    """Show the progress of `total` units of work, of which an earlier start has finished `done`.

    Work inside other work, such as a step's episodes, gets a bar under the first one, and no lines in a log.
    """
    enclosing = _enclosing.get()
    with ExitStack() as stack:
        bars = enclosing.bars if enclosing else stack.enter_context(_terminal_bars())
        tracker = Tracker(label, total, done, bars, logs=enclosing is None)
        stack.callback(tracker.close)
        stack.callback(_enclosing.reset, _enclosing.set(tracker))
        yield tracker


def duration(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.0f} s"
    hours, minutes = divmod(round(seconds / 60), 60)
    return f"{hours} h {minutes} min" if hours else f"{minutes} min"


@contextmanager
def _terminal_bars() -> Iterator[Progress | None]:
    """Take the terminal's last lines for bars, until the end. Yields None if there is no terminal, or it is taken."""
    console = Console(soft_wrap=True)  # a printed command must stay one line, to be copied
    if not (sys.stdout.isatty() and console.is_interactive) or isinstance(sys.stdout, FileProxy):
        yield None
        return
    with Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(bar_width=16, table_column=Column(no_wrap=True)),
        MofNCompleteColumn(table_column=Column(no_wrap=True)),
        TextColumn("{task.fields[left]}", style="progress.remaining"),
        TextColumn("{task.fields[status]}", markup=False, table_column=Column(no_wrap=False)),
        console=console,
        transient=True,
        refresh_per_second=2,
        redirect_stderr=sys.stderr.isatty(),  # warnings that go to a file must still go there
    ) as bars:
        yield bars
