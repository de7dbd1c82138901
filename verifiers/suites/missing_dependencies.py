"""Tell a program or a package that the tests need, and the sandbox lacks, from a failure of the policy's."""

import re
from collections.abc import Awaitable, Callable
from dataclasses import replace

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


def lacks_in(
    output: str, attempt: Attempt, suite: Suite, staged: Staged, command: str = "", status: int = 0
) -> set[str]:
    """What a failed run says is missing, if the tests themselves use it and it is not for the agent to make."""
    uses = {
        ("package", name): rf"(\bimport (\w+, )*|\bfrom |-m |importorskip\(.){name}\b"
        for name in _PACKAGE.findall(output)[:_MOST]
    }
    if status == 127 or "] Error 127" in output:  # make passes it on so
        names = map("".join, _PROGRAM.findall(output)[:_MOST])
        uses |= {("program", name): rf"(?<![\w-]){re.escape(name)}(?![\w-])" for name in names}
    made = " ".join([attempt.instruction, *suite.solution.keys() - suite.guessed])
    uses = {key: use for key, use in uses.items() if not re.search(rf"(?i)(?<!\w){re.escape(key[1])}(?!\w)", made)}
    if not uses:
        return set()
    hidden = [command, suite.patch, *filter(None, suite.hidden.values())]
    visible = list(filter(None, map(attempt.original, staged.trusted)))

    def is_lack(kind: str, use: str) -> bool:
        unseen, seen = ([text for text in texts if re.search(use, text)] for texts in (hidden, visible))
        if kind == "program":  # a script that sources a file may be calling the agent's function
            return any(not _SOURCES.search(text) for text in (*unseen, *seen))
        return bool(unseen or seen) if suite.patch else bool(unseen and not seen)  # a visible test asks for its imports

    return {f"the {kind} {name}" for (kind, name), use in uses.items() if is_lack(kind, use)}


class BaselineRun:
    """The policy can print anything, so a lack counts only if the untouched workspace shows it too.

    That is run once, and only when an attempt has shown a lack.
    """

    def __init__(self) -> None:
        self._lacks: dict[str, set[str]] = {}  # by the sandbox's name

    async def verdict(
        self,
        run: Callable[[Attempt, VerifierContext], Awaitable[tuple[Verdict, set[str]]]],
        attempt: Attempt,
        context: VerifierContext,
    ) -> Verdict:
        verdict, lacks = await run(attempt, context)
        if not lacks or verdict.findings:
            return verdict
        if context.sandbox.name not in self._lacks:
            with scratch_folder() as empty:
                _, self._lacks[context.sandbox.name] = await run(
                    replace(attempt, workspace=attempt.start or empty), context
                )
        if real := lacks & self._lacks[context.sandbox.name]:
            return Verdict(Score(evidence=f"the tests need {', '.join(sorted(real))}, which the sandbox lacks"))
        return verdict
