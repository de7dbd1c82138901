"""Tasks that ask for a Lean proof: a user's own with `theorem`, and what the built-in family shares with them."""

import re
import textwrap
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from rolltap.core.errors import RolltapError
from rolltap.harness.reply_parsing import code_in
from rolltap.harness.tasks.base import AnswerFile, Task
from rolltap.harness.tasks.readers.rows import Row, Text
from rolltap.sandbox.base import Sandbox
from rolltap.verifiers.lean.statement import PROOF_FILE, Statement
from rolltap.verifiers.lean.toolchain import find_toolchain
from rolltap.verifiers.lean.verifier import LeanProof

_IMPORT = re.compile(r"^import[ \t]+(\S+).*\n?", re.MULTILINE)
_DECLARED = re.compile(
    r"^[ \t]*(?:@\[[^\]\n]{0,200}\] ?)?(?:(?:private|protected|noncomputable) )*"
    r"(?:theorem|lemma|def|abbrev|opaque|structure|inductive|class)\s+([^\s:({\[⦃]*[^\s:({\[⦃.])",
    re.MULTILINE,
)
_TERM = re.compile(r"(by|fun)\b|[λ⟨@A-Z]|\w+\.\w")


class _Theorem(BaseModel):
    theorem: Text
    header: Text | Literal[""] = ""


@dataclass(frozen=True)
class _WithLean:
    """Lets the agent run `lean`."""

    def missing_requirements(self, sandbox: Sandbox) -> str | None:
        return None  # the verifier says so

    async def start(self, workspace: Path, sandbox: Sandbox) -> Sandbox:
        return find_toolchain().fit(sandbox)


def with_theorem(task: Task, row: Row) -> Task:
    fields = row.fields(_Theorem)
    try:
        statement = Statement.of(fields.theorem, fields.header)
    except ValueError as error:
        raise RolltapError(f"{row.place}: theorem: {error}") from None
    if PROOF_FILE in task.files:
        raise RolltapError(f"{row.place}: files: {PROOF_FILE} is made from `header` and `theorem`. Remove it")
    return proving(task, statement, row.settings.seconds)


def proving(task: Task, statement: Statement, seconds: float | None) -> Task:
    """Make a task ask for a proof of the statement."""
    return replace(
        task,
        instruction=f"{task.instruction}\n\n{request(statement)}".lstrip(),
        files={**task.files, PROOF_FILE: statement.start},
        verifiers=(*task.verifiers, LeanProof(statement, seconds or LeanProof.seconds)),
        environment=task.environment or _WithLean(),
        answer_file=task.answer_file or AnswerFile(PROOF_FILE, partial(proof_file, statement)),
    )


def request(statement: Statement) -> str:
    return (
        f"Replace the `sorry` in {PROOF_FILE} with a Lean 4 proof. Keep the statement, and use no new axiom, "
        f"native_decide or bv_decide.\n\n```lean\n{statement.start}```"
    )


def proof_file(statement: Statement, reply: str) -> str:
    """Make the proof file from a reply: tactics, a term, the theorem with its proof and any lemmas, or a whole file."""
    code = code_in(reply, "lean", "lean4").replace("\r\n", "\n")
    code = textwrap.dedent(code).strip()
    declared = set(_DECLARED.findall(code))
    if statement.name not in declared:
        proof = code.removeprefix(":=").lstrip()
        if not _TERM.match(proof):
            proof = "by\n" + textwrap.indent(proof or "sorry", "  ")
        return statement.proved_by(proof)

    modules = dict.fromkeys(_IMPORT.findall(statement.header + code))
    imports = "".join(f"import {module}\n" for module in modules)
    header = _IMPORT.sub("", statement.header)
    code = _IMPORT.sub("", code)
    restates_header = header.strip() in code or declared & set(_DECLARED.findall(header))
    if restates_header:
        header = ""
    return f"{imports}{header}{code}\n"
