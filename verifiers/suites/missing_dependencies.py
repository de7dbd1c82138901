"""Tell a program or a package that the tests need, and the sandbox lacks, from a failure of the policy's.

Such a lack leaves the episode unscored.
"""

import re
from collections.abc import Awaitable, Callable
from dataclasses import replace

from rolltap.sandbox.defaults import pristine
from rolltap.sandbox.paths import scratch_folder
from rolltap.traces.types import Score
from rolltap.verifiers.base import Attempt, Verdict, VerifierContext
from rolltap.verifiers.suites.staging import Staged
from rolltap.verifiers.suites.suite import Suite

_PACKAGE = re.compile(r"(?:No module named|the workspace has no module) '?(\w{1,80})(?![\w.])")
_PROGRAM = re.compile(
    r": ([\w.+-]{1,80}): (?:command )?not found|^(?:\S{0,20}env|make\S{0,5}): \W?([\w.+-]{1,80})\W?: No such file",
    re.MULTILINE,
)
_SOURCES = re.compile(r"(^|[;&])[ \t]*(source|\.) ", re.MULTILINE)
_MOST = 20


def missing_dependencies(
    output: str, attempt: Attempt, suite: Suite, staged: Staged, command: str = "", status: int = 0
) -> set[str]:
    """List what a failed run says is missing, if the tests themselves use it and it is not for the agent to make."""
    if suite.has_control:
        return set()
    patterns = {}  # for each kind and name, what a use of it looks like
    for name in _PACKAGE.findall(output)[:_MOST]:
        patterns["package", name] = rf"(\bimport (\w+, )*|\bfrom |-m |importorskip\(.){name}\b"
    if status == 127 or "] Error 127" in output:  # the latter is how make passes it on
        for name in map("".join, _PROGRAM.findall(output)[:_MOST]):
            patterns["program", name] = rf"(?<![\w-]){re.escape(name)}(?![\w-])"
    if not patterns:
        return set()

    asked_for = " ".join([attempt.instruction, *suite.solution.keys() - suite.guessed])
    hidden = [command, suite.patch, *filter(None, suite.hidden.values())]
    visible = list(filter(None, map(attempt.original, staged.trusted)))
    missing = set()
    for (kind, name), pattern in patterns.items():
        if re.search(rf"(?i)(?<!\w){re.escape(name)}(?!\w)", asked_for):
            continue
        hidden_uses = [text for text in hidden if re.search(pattern, text)]
        visible_uses = [text for text in visible if re.search(pattern, text)]
        if kind == "program":  # a script that sources a file may be calling the agent's function
            is_needed = any(not _SOURCES.search(text) for text in hidden_uses + visible_uses)
        elif suite.patch:
            is_needed = bool(hidden_uses or visible_uses)
        else:  # a visible test asks the agent for what it imports
            is_needed = bool(hidden_uses and not visible_uses)
        if is_needed:
            missing.add(f"the {kind} {name}")
    return missing


class BaselineRun:
    """Confirms a missing dependency by running the tests on the untouched workspace: the policy can print anything.

    That is done once, and only when an attempt has shown something missing.
    """

    def __init__(self) -> None:
        self._missing: dict[str, set[str]] = {}  # by the sandbox's name

    async def verdict(
        self,
        run: Callable[[Attempt, VerifierContext], Awaitable[tuple[Verdict, set[str]]]],
        attempt: Attempt,
        context: VerifierContext,
    ) -> Verdict:
        """Run the tests. If they failed for want of a dependency, the score has no value."""
        verdict, missing = await run(attempt, context)
        if not missing or verdict.findings:
            return verdict
        sandbox = context.sandbox.name
        if sandbox not in self._missing:
            with scratch_folder() as empty:
                untouched = replace(attempt, workspace=attempt.start or empty)
                _, self._missing[sandbox] = await run(untouched, replace(context, sandbox=pristine(context.sandbox)))
        if confirmed := missing & self._missing[sandbox]:
            return Verdict(Score(evidence=f"the tests need {', '.join(sorted(confirmed))}, which the sandbox lacks"))
        return verdict
