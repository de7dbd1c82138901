"""Per-test results from what a test command wrote: JUnit XML, TAP, or the log of unittest, pytest or SymPy."""

import re
from collections.abc import Callable, Iterator
from xml.etree import ElementTree

from rolltap.verifiers.suites.results import Result

_TAP = re.compile(r"(\s*)(not ok|ok)\b *(\d*)(?: *-)? *(.*)")
_PLAINLY_TAP = re.compile(r"^(TAP version \d+\r?$|not ok \d|ok 1( - |\r?$))", re.MULTILINE)  # unlike "ok 3 files"
_UNITTEST = re.compile(r"(\w+) \(([\w.]+)\)")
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
        outcome = "passed" if bad is None else "skipped" if bad.tag == "skipped" else "failed"
        detail = "" if bad is None else bad.get("message") or bad.text or ""
        yield Result(f"{group}.{name}".removeprefix("."), outcome, detail, (name,))


def tap(text: str) -> Iterator[Result]:
    """The plan is a test too: it must be there once, and count the tests that reported."""
    lines = text.split("\n")
    plans = [found[1] for line in lines if (found := re.match(r"1\.\.(\d{1,9})\s*(#|$)", line))]
    tests = [found for line in lines if (found := _TAP.fullmatch(line.rstrip()))]
    if not (plans or _PLAINLY_TAP.search(text) or [test[3] for test in tests[:2]] == ["1", "2"]):
        return
    for _, word, number, rest in (test.groups() for test in tests):
        name, *directive = re.split(r"(?i)(?<!\\)# *(?=skip|todo)", rest, maxsplit=1)
        outcome = "skipped" if directive else "passed" if word == "ok" else "failed"
        yield Result(name.strip() or number, outcome, "".join(directive))
    count = sum(not test[1] for test in tests)
    if plans != [str(count)] or not count or any(line.startswith("Bail out!") for line in lines):
        yield Result("the TAP plan", "failed", f"{count} tests reported, of {' or '.join(plans[:3]) or 'no plan'}")


def unittest(text: str) -> Iterator[Result]:
    """A test with a docstring is also known by its first line, which is how SWE-bench names Django's."""
    names: tuple[str, ...] = ()
    for line in map(str.strip, text.split("\n")):
        head, dots, tail = (line + " ").partition(" ... ")
        if (failure := re.match(r"(?:FAIL|ERROR): (\w+) \(([\w.]+)\)", line)) and not dots:
            first, *rest = _unittest_names(failure[1], failure[2])
            yield Result(first, "failed", "", tuple(rest))
        elif found := _UNITTEST.fullmatch(head.strip()):
            names = _unittest_names(found[1], found[2])
        elif dots and names and len(names) < 5:
            names = (*names, head)
        word = (tail.rpartition(" ... ")[2] if dots else line).strip()
        if names and re.fullmatch(r"ok|OK|FAIL|ERROR|expected failure|unexpected success|skipped\b.*", word):
            yield Result(names[0], "skipped" if word[0] == "s" else _WORDS.get(word, "failed"), "", names[1:])
            names = ()


def _unittest_names(method: str, place: str) -> tuple[str, ...]:
    group = place.removesuffix(f".{method}")  # Python repeats the method from 3.11
    return f"{group}.{method}", f"{method} ({group})", f"{method} ({group}.{method})", method


def pytest(text: str) -> Iterator[Result]:
    """The summary that `-rA` prints last. Tests of pytest itself print others before it."""
    lines = re.split(r"=+ short test summary info =+", text)
    for word, name in re.findall(r"^(PASSED|FAILED|ERROR|XFAIL) (\S.*)$", lines[-1] if lines[1:] else "", re.MULTILINE):
        yield Result(name if word == "PASSED" else name.partition(" - ")[0], _WORDS.get(word, "failed"))


def sympy(text: str) -> Iterator[Result]:
    for line in map(str.split, text.split("\n")):
        words = [word for word in line if word not in ("[OK]", "[FAIL]")]
        if words[1:] and words[0].startswith("test_") and words[-1] in ("ok", "F", "E"):
            yield Result(words[0], _WORDS.get(words[-1], "failed"))


LOGS: dict[str, Callable[[str], Iterator[Result]]] = {
    "tap": tap,
    "unittest": unittest,
    "pytest": pytest,
    "sympy": sympy,
}
