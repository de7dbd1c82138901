"""Per-test results from what a test command wrote: JUnit XML, TAP, or the log of unittest, pytest or SymPy."""

import re
from collections.abc import Callable, Iterator
from xml.etree import ElementTree

from rolltap.verifiers.suites.results import Result

_TAP = re.compile(r"(?P<indent>\s*)(?P<word>not ok|ok)\b *(?P<number>\d*)(?: *-)? *(?P<rest>.*)")
_PLAINLY_TAP = re.compile(r"^(TAP version \d+\r?$|not ok \d|ok 1( - |\r?$))", re.MULTILINE)  # unlike "ok 3 files"
_UNITTEST = re.compile(r"(\w+) \(([\w.]+)\)")
_RUN_ON = re.compile(r"(?<= \.\.\. )(?=\w+ \([\w.]+\)( \.\.\. |\r?$))", re.MULTILINE)
_COLOUR = re.compile(r"\x1b\[[\d;]*m")
_PYTEST_WORDS = ("PASSED", "FAILED", "ERROR", "XFAIL")
_WORDS = {"ok": "passed", "OK": "passed", "PASSED": "passed", "expected failure": "xfailed", "XFAIL": "xfailed"}


def junit(text: str) -> Iterator[Result]:
    try:
        if "<!DOCTYPE" in text:  # entities can expand without bound
            raise ElementTree.ParseError("it has a DOCTYPE")
        cases = list(ElementTree.fromstring(text).iter("testcase"))
    except (ElementTree.ParseError, ValueError) as error:
        yield Result("the JUnit report", "failed", str(error))
        return
    for case in cases:
        name, group = case.get("name", ""), case.get("classname", "")
        bad = next((child for child in case if child.tag in ("failure", "error", "skipped")), None)
        if bad is None:
            outcome, detail = "passed", ""
        else:
            outcome = "skipped" if bad.tag == "skipped" else "failed"
            detail = bad.get("message") or bad.text or ""
        yield Result(f"{group}.{name}".removeprefix("."), outcome, detail, aliases=(name,))


def tap(text: str) -> Iterator[Result]:
    """Read TAP. The plan is a test too: it must be there once, and count the tests that reported."""
    lines = text.split("\n")
    plans = [found[1] for line in lines if (found := re.match(r"1\.\.(\d{1,9})\s*(#|$)", line))]
    tests = [found for line in lines if (found := _TAP.fullmatch(line.rstrip()))]
    is_numbered = [test["number"] for test in tests[:2]] == ["1", "2"]
    if not (plans or _PLAINLY_TAP.search(text) or is_numbered):
        return
    for test in tests:
        name, *directive = re.split(r"(?i)(?<!\\)# *(?=skip|todo)", test["rest"], maxsplit=1)
        name = name.strip() or test["number"]
        if directive:
            yield Result(name, "skipped", detail=directive[0])
        else:
            yield Result(name, "passed" if test["word"] == "ok" else "failed")
    count = sum(not test["indent"] for test in tests)  # subtests are indented, and not in the plan
    bailed_out = any(line.startswith("Bail out!") for line in lines)
    if plans != [str(count)] or not count or bailed_out:
        yield Result("the TAP plan", "failed", f"{count} tests reported, of {' or '.join(plans[:3]) or 'no plan'}")


def unittest(text: str) -> Iterator[Result]:
    """Read unittest's verbose log. A test is also known by its docstring's first line, as SWE-bench names Django's."""
    names: tuple[str, ...] = ()  # of the test whose verdict is still to come
    text = _RUN_ON.sub("\n", text)  # before Python 3.11, a failed subtest leaves its line to the next test
    for line in map(str.strip, text.split("\n")):
        head, dots, tail = (line + " ").partition(" ... ")
        failure = re.match(r"(?:FAIL|ERROR): (\w+) \(([\w.]+)\)", line)
        if failure and not dots:
            name, *aliases = _unittest_names(failure[1], failure[2])
            yield Result(name, "failed", aliases=tuple(aliases))
        elif found := _UNITTEST.fullmatch(head.strip()):
            names = _unittest_names(found[1], found[2])
        elif dots and names and len(names) < 5:  # the docstring's first line
            names = (*names, head)
        word = (tail.rpartition(" ... ")[2] if dots else line).strip()
        if names and re.fullmatch(r"ok|OK|FAIL|ERROR|expected failure|unexpected success|skipped\b.*", word):
            outcome = "skipped" if word.startswith("skipped") else _WORDS.get(word, "failed")
            yield Result(names[0], outcome, aliases=names[1:])
            names = ()


def _unittest_names(method: str, place: str) -> tuple[str, ...]:
    group = place.removesuffix(f".{method}")  # Python repeats the method from 3.11
    return f"{group}.{method}", f"{method} ({group})", f"{method} ({group}.{method})", method


def pytest(text: str) -> Iterator[Result]:
    """Read the log of `pytest -rA`, or of `pytest -v` from before 4.5, which has no such summary.

    Tests of pytest itself print other runs before the last summary. Those count only for names that it lacks.
    """
    before, _, summary = _COLOUR.sub("", text).rpartition("= short test summary info =")
    final = list(_pytest_lines(summary))
    yield from final
    named = {result.name for result in final}
    yield from (result for result in _pytest_lines(before) if result.name not in named)


def _pytest_lines(text: str) -> Iterator[Result]:
    for line in map(str.rstrip, text.split("\n")):
        first, _, rest = line.partition(" ")
        start, _, last = line.rpartition(" ")
        if first == "PASSED" and rest:
            yield Result(rest, "passed")
        elif first in _PYTEST_WORDS and rest:
            name, _, reason = rest.partition(" - ")
            yield Result(name, _WORDS.get(first, "failed"), detail=reason)
        elif last in _PYTEST_WORDS and "::" in start:
            yield Result(start, _WORDS.get(last, "failed"))


def sympy(text: str) -> Iterator[Result]:
    for line in map(str.split, text.split("\n")):
        words = [word for word in line if word not in ("[OK]", "[FAIL]")]
        if len(words) > 1 and words[0].startswith("test_") and words[-1] in ("ok", "F", "E"):
            yield Result(words[0], _WORDS.get(words[-1], "failed"))


LOGS: dict[str, Callable[[str], Iterator[Result]]] = {
    "tap": tap,
    "unittest": unittest,
    "pytest": pytest,
    "sympy": sympy,
}
