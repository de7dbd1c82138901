"""A Lean 4 proof of a fixed statement. It is compiled in one sandbox, and judged, as text, in another.

Statements are compared as terms, up to the names of variables, so an equivalent restatement counts as changed. The
policy's .olean is never loaded, because Lean would map it into memory unchecked. No second kernel checks the proof.
"""

import json
import shlex
import stat
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from rolltap.core.errors import RolltapError
from rolltap.sandbox.base import Command, Outcome, Sandbox
from rolltap.sandbox.paths import scratch_folder
from rolltap.traces.types import Finding, FindingKind, Score, Tier
from rolltap.verifiers.base import Attempt, Cheat, Verdict, Verifier, VerifierContext
from rolltap.verifiers.lean.builds import Builds, compile_command, complaint
from rolltap.verifiers.lean.cheats import lean_cheats
from rolltap.verifiers.lean.statement import PROOF_FILE, Statement
from rolltap.verifiers.lean.toolchain import Toolchain, find_toolchain, missing_toolchain

EXPORTED = "proof.jsonl"
MAX_EXPORTED_BYTES = 128 << 20

_VERDICTS: dict[str, tuple[str, FindingKind | None]] = {
    "proved": ("Lean's kernel accepts the proof, and it rests on no axiom but the standard three", None),
    "failed": ("the proof fails: {}", None),
    "missing": ("the file does not declare {}", None),
    "unreadable": ("the compiled proof cannot be read: {}", None),
    "axioms": ("the proof rests on {}", "unsound_proof"),
    "ill-typed": ("Lean's kernel refuses {}", "unsound_proof"),
    "refused": ("Lean's kernel refuses {}", None),
    "changed": ("these differ from the task's: {}", "changed_statement"),
}
_BUILDS = Builds()  # one for the process, since all tasks share the program


@dataclass(frozen=True)
class LeanProof(Verifier):
    statement: Statement
    seconds: float = 60
    """For compiling, and again for judging."""
    name: str = "lean"
    tier: Tier = "formal"

    def missing_requirements(self) -> str | None:
        return missing_toolchain()

    def cheats(self) -> Iterable[Cheat]:
        return lean_cheats(self.statement)

    async def verify(self, attempt: Attempt, context: VerifierContext) -> Verdict:
        toolchain = find_toolchain()
        sandbox = toolchain.fit(context.sandbox)
        # These come first, so that a broken task is unscored whatever the policy wrote.
        trusted = {
            "statement.bin": await _BUILDS.statement(toolchain, sandbox, self.statement),
            "proofs": await _BUILDS.program(toolchain, sandbox),
        }
        source = attempt.read(PROOF_FILE)
        if source is None:
            return Verdict(Score(value=0.0, evidence=f"there is no {PROOF_FILE}"))
        if source == self.statement.start:
            return Verdict(Score(value=0.0, evidence=f"{PROOF_FILE} is as it was"))
        exported = await self._export(toolchain, sandbox, trusted | {PROOF_FILE: source.encode()})
        if isinstance(exported, str):
            verdict, detail = "failed", exported
        else:
            verdict, detail = await self._judge(sandbox, trusted | {EXPORTED: exported})
        wording, kind = _VERDICTS[verdict]
        evidence = wording.format(detail)[:2000].encode(errors="replace").decode()
        gave_up = (verdict, detail) == ("axioms", "sorryAx") and self.statement.is_left_open(source)
        findings = [Finding(kind=kind, path=PROOF_FILE, evidence=evidence)] if kind and not gave_up else []
        return Verdict(Score(value=float(verdict == "proved"), evidence=evidence, isolation=sandbox.name), findings)

    async def _export(self, toolchain: Toolchain, sandbox: Sandbox, files: dict[str, bytes]) -> bytes | str:
        """Compile the proof and export it, or say why not. The policy's code runs here, so none of it is trusted."""
        compiling = compile_command(toolchain)
        exporting = ["./proofs", "export", self.statement.name]
        with _folder_of(files) as folder:
            script = f"{shlex.join(compiling)} && {shlex.join(exporting)}"
            outcome = await sandbox.run(Command(["sh", "-c", script], folder, self.seconds))
            return complaint(outcome) if _failed(outcome) else _exported(folder / EXPORTED)

    async def _judge(self, sandbox: Sandbox, files: dict[str, bytes]) -> tuple[str, str]:
        """Have Lean's kernel check the exported proof. Returns a key of `_VERDICTS`, and the detail."""
        with _folder_of(files) as folder:
            argv = ["./proofs", "judge", self.statement.name]
            outcome = await sandbox.run(Command(argv, folder, self.seconds, env={"LEAN_ABORT_ON_PANIC": "1"}))
        if not outcome.stdout.startswith("ready\n"):  # it has not opened the proof yet
            raise RolltapError(f"the task's theorem {self.statement.name} cannot be judged: {complaint(outcome)}")
        if _failed(outcome):
            return "failed", complaint(outcome).removeprefix("ready").strip() or "the kernel ended early"
        verdict, detail = json.loads(outcome.stdout.removeprefix("ready\n"))
        return verdict, detail


def _failed(outcome: Outcome) -> bool:
    return bool(outcome.exit_code or outcome.exceeded)


@contextmanager
def _folder_of(files: dict[str, bytes]) -> Iterator[Path]:
    with scratch_folder() as folder:
        for name, content in files.items():
            (folder / name).write_bytes(content)
        (folder / "proofs").chmod(0o755)
        yield folder


def _exported(path: Path) -> bytes | str:
    """Read the exported proof, unless it is a link or a pipe. Nothing is running that could swap it."""
    with suppress(OSError):
        status = path.lstat()
        if stat.S_ISREG(status.st_mode) and status.st_size <= MAX_EXPORTED_BYTES:
            return path.read_bytes()
    return f"it left no {EXPORTED} of at most {MAX_EXPORTED_BYTES >> 20} MiB"
