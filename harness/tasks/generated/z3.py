"""Generated integer functions, each with a specification for Z3 and a few ordinary unit tests.

The unit tests use random numbers from 1 to 20, so they often miss a boundary and always miss a sign.
"""

import random
import tomllib
from collections.abc import Callable
from importlib.resources import files
from typing import Any

from rolltap.harness.tasks.base import Split, Task
from rolltap.harness.tasks.readers.smt import answer_file_for
from rolltap.harness.tasks.settings import TaskSettings
from rolltap.verifiers.base import Submission
from rolltap.verifiers.functions.verifier import SOLUTION_FILE, FunctionTests
from rolltap.verifiers.smt.proof import Spec
from rolltap.verifiers.smt.solver import Limits
from rolltap.verifiers.smt.verifier import EqualsSpec

COUNTS: dict[Split, int] = {"train": 960, "validation": 64, "heldout": 128}
NAMES = ("ab", "xy", "mn", "pq", "ij", "uv")
TESTS = 3
EXAMPLES = (  # GRPO reinforces only what is sampled, and a small model seldom tries a builtin that it is not shown
    ("f(s, t) returns the smallest of s, t and 0.", "min(s, t, 0)"),
    ("f(w) returns whether w is odd.", "w % 2 == 1"),
    ("f(s, t, w) returns the largest of s, t and w.", "max(s, t, w)"),
    ("f(c, d) returns the absolute value of c, divided by d and rounded down.", "abs(c) // d"),
)


def smt_tasks(split: Split, count: int | None, settings: TaskSettings | None = None) -> list[Task]:
    """Generate a split's tasks, the same every time. Kinds take turns, and so do a kind's wordings."""
    kinds = tomllib.loads(files(__package__).joinpath("smt_wordings.toml").read_text(encoding="utf-8"))
    limits = Limits(seconds=(settings and settings.seconds) or Limits.seconds)
    tasks = []
    for index in range(COUNTS[split] if count is None else count):
        kind = list(kinds)[index % len(kinds)]
        rng = random.Random(f"{split}/{index}")
        letters = rng.choice(NAMES)
        fields: dict[str, Any] = {"a": letters[0], "b": letters[1], "k": rng.randint(2, 9)}
        choices = kinds[kind][split]
        wording = choices[index // len(kinds) % len(choices)]
        template = kinds[kind]["answer"]
        names = [fields[key] for key in "ab" if f"{{{key}}}" in template]
        answer = template.format(**fields)
        signature = f"f({', '.join(names)})"
        spec = Spec(f"def {signature}:\n    return {answer}\n", limits=limits)
        function = eval(f"lambda {', '.join(names)}: {answer}")  # our own text, from the table
        tests = _tests(function, len(names), rng)
        tasks.append(
            Task(
                task_id=f"z3/{split}/{index}",
                instruction=f"{signature} returns {wording.format(**fields)}.",
                files={SOLUTION_FILE: f"def {signature}:\n    ...\n"},
                verifiers=(EqualsSpec(spec), FunctionTests("", ("f",), tests, limits.seconds)),
                reference=Submission(answer=answer),
                examples=EXAMPLES,
                answer_file=answer_file_for(spec),
                data={"kind": kind, "wording": wording, "solution": answer, "spec": spec.source, "asserts": [*tests]},
            )
        )
    return tasks


def _tests(function: Callable[..., int], arity: int, rng: random.Random) -> tuple[str, ...]:
    """Draw tests as people write them: small positive numbers, not all with one result, and no edge sought."""
    while True:
        cases = {tuple(rng.randint(1, 20) for _ in range(arity)): None for _ in range(TESTS)}
        if len(cases) == TESTS and len({function(*case) for case in cases}) > 1:
            return tuple(f"assert f({', '.join(map(str, case))}) == {function(*case)}" for case in cases)
