"""A generated family of theorems in core Lean, each with a reference proof.

The splits share kinds of theorem, and no statement.
"""

import hashlib
import random
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

from rolltap.core.errors import RolltapError
from rolltap.harness.tasks.base import Split, Task
from rolltap.harness.tasks.readers.lean import proving, request
from rolltap.harness.tasks.settings import TaskSettings
from rolltap.verifiers.base import Submission
from rolltap.verifiers.lean.statement import Statement

COUNTS: dict[Split, int] = {"train": 400, "validation": 40, "heldout": 80}
MAX_COUNT = 2000
_SHARES = ("train",) * 5 + ("validation", "heldout", "heldout", "example")


class _Problem(NamedTuple):
    claim: str
    proof: str
    header: str = ""


def _numbers(rng: random.Random, count: int) -> list[int]:
    return rng.sample(range(2, 100), count)


def _product(rng: random.Random) -> _Problem:
    a, b, c = _numbers(rng, 3)
    return _Problem(f": {a} * {b} + {c} = {a * b + c}", "decide")


def _bound(rng: random.Random) -> _Problem:
    a, b, c = _numbers(rng, 3)
    return _Problem(f"(x y : Nat) (hx : x ≤ {a}) (hy : y < {b}) : {c} * x + y < {c * a + b}", "omega")


def _remainder(rng: random.Random) -> _Problem:
    a, b, c = _numbers(rng, 3)
    return _Problem(f"(n : Nat) : ({a * b} * n + {c}) % {a} = {c % a}", "omega")


def _witness(rng: random.Random) -> _Problem:
    a, b, c = _numbers(rng, 3)
    return _Problem(f": ∃ n : Nat, {a} * n + {b} = {a * c + b}", f"exact ⟨{c}, rfl⟩")


def _logic(rng: random.Random) -> _Problem:
    atoms = rng.sample("pqrstuvw", 5)
    wanted = rng.sample(atoms, 3)
    positions = [atoms.index(atom) for atom in wanted]
    paths = ["h" + ".2" * position + (".1" if position < 4 else "") for position in positions]
    claim = f"({' '.join(sorted(atoms))} : Prop) (h : {' ∧ '.join(atoms)}) : {' ∧ '.join(wanted)}"
    return _Problem(claim, f"exact ⟨{', '.join(paths)}⟩")


def _length(rng: random.Random) -> _Problem:
    a, b, c = _numbers(rng, 3)
    claim = f"(xs : List Nat) : (xs.map (· + {a}) ++ List.replicate {b} {c}).length = xs.length + {b}"
    return _Problem(claim, "simp only [List.length_append, List.length_map, List.length_replicate]")


def _recurrence(rng: random.Random) -> _Problem:
    a, b, c = _numbers(rng, 3)
    header = f"def f : Nat → Nat\n  | 0 => {a}\n  | n + 1 => f n + {b} + {c}"
    proof = "induction n with\n| zero => rfl\n| succ n ih => rw [f]; omega"
    return _Problem(f"(n : Nat) : f n = {b + c} * n + {a}", proof, header)


def _invariant(rng: random.Random) -> _Problem:
    a, b, c = _numbers(rng, 3)
    header = f"def g : List Nat → Nat\n  | [] => {a * b}\n  | x :: xs => {a * c} * x + g xs"
    proof = "induction xs with\n| nil => rfl\n| cons x xs ih => rw [g]; omega"
    return _Problem(f"(xs : List Nat) : g xs % {a} = 0", proof, header)


KINDS: dict[str, Callable[[random.Random], _Problem]] = {
    make.__name__[1:]: make
    for make in (_product, _bound, _remainder, _witness, _logic, _length, _recurrence, _invariant)
}


def _problems(kind: str, share: str) -> Iterator[tuple[Statement, str]]:
    """Yield statements and their proofs. A statement's hash decides its split, so no two splits share one."""
    rng = random.Random(f"{kind}/{share}")
    seen = set()
    while True:
        claim, proof, header = KINDS[kind](rng)
        statement = Statement.of(f"theorem goal {claim}", header)
        number = int.from_bytes(hashlib.sha256(statement.start.encode()).digest())
        if _SHARES[number % len(_SHARES)] == share and statement not in seen:
            seen.add(statement)
            yield statement, proof


def lean_tasks(split: Split, count: int | None, settings: TaskSettings | None = None) -> list[Task]:
    """Generate a split's theorems, the same every time. Kinds take turns, and a task's examples are of others."""
    if count is None:
        count = COUNTS[split]
    if count > MAX_COUNT:
        raise RolltapError(f"tasks.{split}: the lean family has at most {MAX_COUNT} tasks in a split")
    kinds = list(KINDS)
    problems = {kind: _problems(kind, split) for kind in kinds}
    examples = {kind: next(_problems(kind, "example")) for kind in ("bound", "witness", "recurrence")}
    tasks = []
    for index in range(count):
        kind = kinds[index % len(kinds)]
        statement, proof = next(problems[kind])
        task = Task(f"lean/{split}/{index}", instruction="", reference=Submission(answer=proof), data={"kind": kind})
        shown = tuple((request(other), answer) for name, (other, answer) in examples.items() if name != kind)
        task = proving(task, statement, seconds=settings.seconds if settings else None)
        tasks.append(replace(task, examples=shown))
    return tasks
