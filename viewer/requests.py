"""Read what the page asks for, from the query of its request."""

from collections.abc import Mapping

from rolltap.core.errors import RolltapError
from rolltap.traces.query.filters import Filter, read_filter
from rolltap.viewer.digests import Digest

Query = Mapping[str, str]

SORTS = ("started_at", "reward", "turns", "turn_tokens", "task_id")
# Beside the filters, these choose the episodes behind a figure. All but `batch` need each episode's digest.
BY_DIGEST = ("field", "value", "metric", "tool", "tool_error", "turn", "route", "purpose")
_NO_FILTERS = ("run", "sort", "page", "fill", "batch", *BY_DIGEST)


class NotFound(RolltapError):
    pass


def filter_of(query: Query) -> Filter:
    return read_filter({name: value for name, value in query.items() if name not in _NO_FILTERS})


def is_chosen(digest: Digest, query: Query) -> bool:
    """Test an episode against the conditions of `BY_DIGEST`. A `field` with no `value` asks for those that lack it."""
    if "field" in query and digest.result.fields.get(query["field"]) != query.get("value"):
        return False
    present = {
        "metric": digest.metrics.keys(),
        "tool": {use.name for use in digest.tools},
        "tool_error": {use.name for use in digest.tools if use.is_error},
        "route": {call.route for call in digest.other_calls},
        "purpose": {call.purpose for call in digest.other_calls if not call.route},
    }
    if any(name in query and query[name] not in values for name, values in present.items()):
        return False
    return "turn" not in query or len(digest.turns) >= count_of(query, "turn")


def order_of(query: Query) -> str:
    """Translate a sort key, such as "-reward", to the terms of an ORDER BY."""
    sort = query.get("sort", "-started_at")
    column = sort.removeprefix("-")
    if column not in SORTS:
        raise RolltapError(f"sort: {sort!r} is not one of {', '.join(SORTS)}, with or without a - before it")
    direction = "DESC" if sort.startswith("-") else "ASC"
    return f"{column} {direction} NULLS LAST, started_at DESC, episode_id"


def count_of(query: Query, name: str) -> int:
    """Read a number from 1, which is also its default."""
    text = query.get(name, "1")
    if not (text.isdecimal() and len(text) < 10 and int(text) > 0):
        raise RolltapError(f"{name}: {text!r} is not a number from 1")
    return int(text)
