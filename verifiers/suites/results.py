"""Set what a test runner reported against the tests that had to pass."""

import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass

from rolltap.traces.types import Check


@dataclass(frozen=True)
class Result:
    name: str
    outcome: str  # passed, failed, skipped or xfailed
    detail: str = ""
    aliases: tuple[str, ...] = ()


def clean(text: str, limit: int = 500) -> str:
    """Make untrusted text fit to store: short, valid UTF-8, and with no NUL."""
    return text[:limit].encode(errors="replace").decode().replace("\0", "")


def _spellings(result: Result) -> Iterator[str]:
    """Yield every name that a task may know a test by.

    SWE-bench took its names from logs: cut at the first space, and for some repositories rewritten.
    """
    name = result.name.replace("::()::", "::")
    yield from (result.name, name, *result.aliases)
    if "::" not in name:
        return
    yield name.partition("[")[0]  # it stands for all its parameters
    yield " ".join(name.split())
    first_word = name.split()[0]
    yield first_word
    yield first_word.replace("MouseButton.LEFT", "1").replace("MouseButton.RIGHT", "3")
    if "[" in first_word and "]" in first_word:
        test, _, parameter = first_word[: first_word.rindex("]")].partition("[")
        if re.match(r"/(?!/)", parameter):  # of an absolute path, only the last part was kept
            parameter = "/" + parameter.rpartition("/")[2]
        yield f"{test}[{parameter}]"


def checks_of(
    expected: Iterable[str], results: Sequence[Result], may_xfail: Collection[str] = (), absent: Sequence[Result] = ()
) -> list[Check]:
    """Make a check for each expected test. `absent` are the files that did not load.

    A name that stands for several tests passes only if all do.
    """
    by_name: dict[str, list[Result]] = {}
    for result in results:
        for spelling in set(_spellings(result)):
            by_name.setdefault(spelling, []).append(result)
    checks = []
    for name in dict.fromkeys(expected):
        found = by_name.get(name, [])
        if any(result.name == name for result in found):
            found = [result for result in found if result.name == name]
        elif name.count("[") > name.count("]") and any(result.outcome == "passed" for result in found):
            found = [result for result in found if result.outcome != "skipped"]  # logs do not name skipped tests
        good = ("passed", "xfailed") if name in may_xfail else ("passed",)
        if not found:
            cause = next((file.detail for file in absent if name.startswith(file.name)), "")
            checks.append(Check(clean(name), "missing", clean(cause)))
        elif bad := next((result for result in found if result.outcome not in good), None):
            skipped = bad.outcome in ("skipped", "xfailed")
            checks.append(Check(clean(name), "skipped" if skipped else "failed", clean(bad.detail)))
        else:
            checks.append(Check(clean(name), "passed"))
    return checks


def summary(checks: Sequence[Check]) -> str:
    bad = [check for check in checks if check.outcome != "passed"]
    if not bad:
        return f"all {len(checks)} tests passed"
    first = bad[0]
    outcome = "is missing" if first.outcome == "missing" else first.outcome
    count = f"{len(checks) - len(bad)} of {len(checks)} tests passed"
    return f"{count}. {first.name} {outcome}: {first.detail}".removesuffix(": ")
