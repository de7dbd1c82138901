"""Find in vLLM's log why it did not start.

vLLM is several processes. The one that fails logs its traceback as an ERROR, and each parent then raises an error that
only points at it. A healthy start prints tracebacks too, for optional packages that are missing.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass

MAX_LENGTH = 500

# As in "(EngineCore pid=7) ERROR 12-31 03:50:45 [core.py:1808] ". A line may have either part, or neither.
_PREFIX = re.compile(r"(?:\(\S+ pid=(?P<pid>\d+)\) )?(?:(?P<level>[A-Z]+) [\d-]+ [\d:]+ \[\S+\] ?)?")


@dataclass(frozen=True)
class _Error:
    message: str
    level: str | None  # None if it was printed, and not logged

    @property
    def points_elsewhere(self) -> bool:
        return "root cause" in self.message


def failure_cause(log: str) -> str:
    errors = [error for error in _errors(log) if error.level in (None, "ERROR")]
    if not errors:
        return log.strip().rpartition("\n")[2][-MAX_LENGTH:]
    if errors[-1].points_elsewhere:
        causes = [error for error in errors if error.level == "ERROR" and not error.points_elsewhere]
        errors = causes or errors  # a process that was killed logs nothing
    return errors[-1].message[:MAX_LENGTH]


def _errors(log: str) -> Iterator[_Error]:
    """Yield the exception that ends each traceback, and any complaint about the command line."""
    prefixes = [prefix for prefix in map(_PREFIX.match, log.splitlines()) if prefix]
    texts = [prefix.string[prefix.end() :] for prefix in prefixes]
    open_tracebacks: set[str | None] = set()  # by process, since their lines may interleave
    for number, (prefix, text) in enumerate(zip(prefixes, texts, strict=True)):
        process = prefix["pid"]
        if text.startswith("Traceback (most recent call last)"):
            open_tracebacks.add(process)
        elif process in open_tracebacks and text and not text.startswith(" "):
            open_tracebacks.remove(process)
            following = "".join(texts[number + 1 : number + 2])
            detail = f" {following.strip()}" if following.startswith(" ") else ""  # where pydantic gives the reason
            yield _Error(text + detail, prefix["level"])
        elif ": error: " in text and not prefix["level"]:
            yield _Error(text.partition(": error: ")[2], level=None)
