"""A comparison as text for a terminal. Pure functions."""

import textwrap
from collections.abc import Iterator, Sequence
from itertools import zip_longest

from rolltap.core.terminal import counted, grid, printable
from rolltap.traces.comparison.changes import Changes, Tally
from rolltap.traces.comparison.results import instruction
from rolltap.traces.conversation import conversation, work_chains
from rolltap.traces.rewards import reward
from rolltap.traces.samples import by_id
from rolltap.traces.types import Trace

NAMED_TASKS = 10  # in a printed list
DEFAULT_FIELDS = 3
DEFAULT_ROWS = 20  # of a field that was not asked for
_GUTTER = " | "


def change_lines(changes: Changes, fields: Sequence[str] = ()) -> Iterator[str]:
    """Yield the tasks won and lost, and a table for each field: by default, for those that sort tasks into kinds."""
    total = Tally.of(changes.tasks)
    yield f"  tasks: {total.won} won, {total.lost} lost, {len(changes.ids('tied'))} tied"
    for label, names in (("won", changes.ids("won")), ("lost", changes.ids("lost"))):
        if names:
            more = f" and {len(names) - NAMED_TASKS} more" if len(names) > NAMED_TASKS else ""
            yield f"  {label}: {', '.join(names[:NAMED_TASKS])}{more}"
    if changes.unpaired:
        yield f"  left out: {counted(changes.unpaired, 'task')} that the two sides did not both score"

    form = ".1%" if changes.binary else ".3f"
    columns = ["tasks", "before", "after", "change", "won", "lost"]

    def row(label: str, tally: Tally) -> list[object]:
        before = format(tally.before, form)
        after = format(tally.after, form)
        change = format(tally.after - tally.before, f"+{form}")
        return [label, tally.tasks, before, after, change, tally.won, tally.lost]

    yield ""
    yield from grid(["", *columns], [row("all", total)])
    for field in fields or changes.grouping_fields()[:DEFAULT_FIELDS]:
        rows = [row(value or "(unknown)", tally) for value, tally in changes.by(field).items()]
        shown = rows if fields else rows[:DEFAULT_ROWS]
        yield ""
        yield from grid([field, *columns], shown)
        if len(shown) < len(rows):
            yield f"and {len(rows) - len(shown)} more: add --by {field}"


def side_by_side(before: Trace, after: Trace, width: int) -> Iterator[str]:
    """Yield two episodes in two columns."""
    column = max(20, (width - len(_GUTTER)) // 2)
    sides = []
    for label, trace in (("before", before), ("after", after)):
        text = printable("\n".join(_episode(label, trace)))
        sides.append([part for line in text.split("\n") for part in textwrap.wrap(line, column) or [""]])
    for left, right in zip_longest(*sides, fillvalue=""):
        yield f"{left:<{column}}{_GUTTER}{right}".rstrip()


def _episode(label: str, trace: Trace) -> Iterator[str]:
    """Yield the instruction, the main chain from its first reply on, and the scores."""
    yield f"{label}: episode {trace.episode.episode_id}, reward {reward(trace):g}"
    yield f"user: {instruction(trace)}"
    chains = work_chains(trace)
    has_replied = False
    for message, call in conversation(chains[0], by_id(trace)) if chains else ():
        has_replied = has_replied or call is not None
        if has_replied:
            actions = [f"-> {tool_call.name}({tool_call.arguments})" for tool_call in message.tool_calls]
            yield f"{message.role}: " + "\n".join(filter(None, [message.content, *actions]))
    if len(chains) > 1:
        yield f"({counted(len(chains) - 1, 'more chain')}: see `rolltap traces show`)"
    for score in trace.scores:
        yield f"score {score.name}: {score.evidence or score.value}"
