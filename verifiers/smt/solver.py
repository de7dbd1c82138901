"""Ask the `z3` program one question. Each gets a process: it starts in milliseconds, and can fail alone."""

import math
import re
import shutil
import signal
import subprocess
import sysconfig
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from rolltap.core.errors import RolltapError
from rolltap.verifiers.smt.terms import Number, Symbol, Terms, Truth, text

MISSING = "z3 is not installed. Run `make setup`, or `pip install '.[verify]'` in a clone of rolltap."
_SLOWEST_MACHINE = 60  # seconds on the clock, for each of CPU time
_VALUE = re.compile(r"\(([xt]\d+)\s+(\(-\s+)?(\w+)")


@dataclass(frozen=True)
class Limits:
    rlimit: int = 2_000_000  # Z3's count of its own work, which is the same on a busy machine
    memory_mb: int = 512
    seconds: float = 10  # of CPU time, for the few routines that do not count their work


class Unknown(Exception):
    """The solver gave up, ran into a limit, or crashed."""


@dataclass(frozen=True)
class Model:
    values: Mapping[str, str]

    def shown(self, term: Number) -> str:
        digits = self.values[term.name] if isinstance(term, Symbol) else str(term)
        return digits if len(digits) <= 100 else f"{digits[:100]}..."

    def holds(self, term: Truth) -> bool:
        return self.values[term.name] == "true" if isinstance(term, Symbol) else term


def program() -> str | None:
    """Find the `z3` program. The one that z3-solver installs beside this Python comes first."""
    return shutil.which("z3", path=sysconfig.get_path("scripts")) or shutil.which("z3")


def find(terms: Terms, goal: Truth, wanted: Sequence[Number | Truth], limits: Limits) -> Model | None:
    """Find inputs for which `goal` holds, with the values of `wanted`. Returns None if provably there are none."""
    if goal is False:
        return None
    names = list(dict.fromkeys(term.name for term in wanted if isinstance(term, Symbol)))
    # A plain (check-sat) picks among tactics by the clock, so its answer would depend on the machine's load.
    query = [*terms.lines, f"(assert {text(goal)})", "(check-sat-using (then simplify smt))"]
    if names:
        query.append(f"(get-value ({' '.join(names)}))")
    answer, _, rest = _run("\n".join(query), limits).partition("\n")
    values = {name: f"-{digits}" if minus else digits for name, minus, digits in _VALUE.findall(rest)}
    if answer == "unsat":
        return None
    if answer == "sat" and values.keys() >= set(names):
        return Model(values)
    if answer not in ("unknown", "timeout"):  # a crash is the solution's doing only if Z3 works otherwise
        _require_working_z3()
    raise Unknown(f"Z3 gave no answer within its limits ({answer[:200] or 'it crashed'})")


def _require_working_z3() -> None:
    said = _run("(check-sat)", Limits())
    if said.strip() != "sat":
        raise RolltapError(f"{program()} does not work: to an empty query it says {said[:200]!r}. Install it again.")


def conflict(declarations: Sequence[str], claims: Sequence[str], limits: Limits) -> list[int]:
    """Find the indices of some claims that cannot hold together. The list is empty if all can."""
    named = [f"(assert (! {claim} :named c{at}))" for at, claim in enumerate(claims)]
    query = ["(set-option :produce-unsat-cores true)", *declarations, *named, "(check-sat)", "(get-unsat-core)"]
    answer, _, rest = _run("\n".join(query), limits).partition("\n")
    if answer not in ("sat", "unsat"):
        raise RolltapError(f"Z3 gave no answer ({answer[:200] or 'it crashed'})")
    return sorted(map(int, re.findall(r"c(\d+)", rest))) if answer == "unsat" else []


def _run(query: str, limits: Limits) -> str:
    path = program()
    if not path:
        raise RolltapError(MISSING)
    # The limit is on CPU time, which the machine's load does not use up. It holds even if this process is killed.
    limited = ["sh", "-c", f'ulimit -t {math.ceil(limits.seconds)} && exec "$@"', "sh"]
    argv = [*limited, path, "-in", f"-memory:{limits.memory_mb}", f"rlimit={limits.rlimit}"]
    patience = _SLOWEST_MACHINE * max(limits.seconds, 1)
    try:
        done = subprocess.run(argv, input=query, capture_output=True, text=True, timeout=patience)
    except subprocess.TimeoutExpired:
        raise RolltapError(f"{path} neither answered nor used up its CPU time in {patience:g} s") from None
    if done.returncode in (-signal.SIGKILL, -signal.SIGXCPU):
        return "timeout"
    return done.stdout or done.stderr
