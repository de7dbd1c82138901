"""Check the files that an agent left against those expected."""

import os
from dataclasses import dataclass

from rolltap.traces.types import Score, Tier
from rolltap.verifiers.base import Attempt, Tree, Verdict, Verifier, VerifierContext


@dataclass(frozen=True)
class FinalState(Verifier):
    """Passes if the workspace holds exactly these paths. White space around a file's text does not count."""

    expected: Tree
    name: str = "state"
    tier: Tier = "tests"
    audit: bool = False
    ignored: tuple[str, ...] = ()  # paths that may be there or not

    async def verify(self, attempt: Attempt, context: VerifierContext) -> Verdict:
        fault = self._fault(attempt)
        return Verdict(Score(value=float(fault is None), evidence=fault or "the workspace is as expected"))

    def _fault(self, attempt: Attempt) -> str | None:
        """Describe the first way in which the workspace differs from what is expected."""
        for name, text in self.expected.items():
            path = attempt.workspace / name
            if os.path.islink(path) or not os.path.exists(path):
                return f"{name!r} is missing"
            if text is None and not path.is_dir():
                return f"{name!r} is not a folder"
            if text is not None:
                found = attempt.read(name)
                if found is None or found.strip() != text.strip():
                    return f"{name!r} does not hold {text!r}"

        folders = [name for name, text in self.expected.items() if text is None]
        for folder in ["", *folders]:
            try:
                names = sorted(os.path.join(folder, entry) for entry in os.listdir(attempt.workspace / folder))
            except PermissionError:
                return f"{folder or '.'!r} was made unreadable"
            for name in names:
                if name not in self.expected and name not in self.ignored:
                    return f"{name!r} should not exist"
        return None
