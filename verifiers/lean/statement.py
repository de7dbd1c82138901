"""A theorem to prove, and the files that state it."""

import re
from dataclasses import dataclass

PROOF_FILE = "Proof.lean"

_NAME = r"(?:«[^»]+»|[^\s:({\[⦃«.])+"
_DECLARATION = re.compile(rf"^[ \t]*(?:@\[[^\]\n]*\]\s*)?(?:theorem|lemma)\s+({_NAME}(?:\.{_NAME})*)", re.MULTILINE)
_STUB = re.compile(r":=(\s*by)?(\s*sorry)?\Z")


@dataclass(frozen=True)
class Statement:
    header: str
    """Imports, options and definitions. Empty, or it ends in a blank line."""
    theorem: str
    """Up to its `:=`."""
    name: str

    @classmethod
    def of(cls, theorem: str, header: str = "") -> "Statement":
        """Read a task's theorem. It may end in `:=`, `:= by` or `:= by sorry`, as data sets write it."""
        theorem, header = (text.replace("\r\n", "\n").strip() for text in (theorem, header))
        names = _DECLARATION.findall(theorem)
        if len(names) != 1:
            raise ValueError("expected one `theorem NAME ... : STATEMENT`. What it needs belongs in `header`")
        return cls(header=f"{header}\n\n" if header else "", theorem=_STUB.sub("", theorem).rstrip(), name=names[0])

    @property
    def start(self) -> str:
        return self.proved_by("by\n  sorry")

    def proved_by(self, proof: str, before: str = "") -> str:
        """Write a whole file. `before` stands between the header and the theorem."""
        if before:
            before += "\n"
        return f"{self.header}{before}{self.theorem} := {proof}\n"

    def renamed(self, name: str) -> str:
        """The theorem, under another name."""
        return _DECLARATION.sub(lambda found: found[0].removesuffix(self.name) + name, self.theorem)

    def is_left_open(self, source: str) -> bool:
        """Whether a file still ends as it began, with the task's own `sorry`."""
        return "".join(source.split()).endswith("".join(f"{self.theorem} := by sorry".split()))
