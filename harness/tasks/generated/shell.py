"""Generated shell tasks, checked on the workspace's final state."""

import random
import tomllib
from collections.abc import Callable
from dataclasses import dataclass
from importlib.resources import files
from typing import Any

from rolltap.harness.tasks.base import Split, Task
from rolltap.harness.tasks.settings import TaskSettings
from rolltap.verifiers.base import Submission, Tree
from rolltap.verifiers.final_state import FinalState

COUNTS: dict[Split, int] = {"train": 1800, "validation": 108, "heldout": 225}
EXTENSIONS = ("txt", "md", "log", "csv")


@dataclass(frozen=True)
class _Names:
    """The placeholders of a wording."""

    a: str  # a file
    b: str  # another file
    d: str  # a folder
    w: str  # a word


@dataclass(frozen=True)
class _Plan:
    before: Tree
    after: Tree
    solution: tuple[str, ...]  # one command a turn


KINDS: dict[str, Callable[[_Names], _Plan]] = {
    "create": lambda n: _Plan({}, {n.a: ""}, (f"touch {n.a}",)),
    "folder": lambda n: _Plan({}, {n.d: None}, (f"mkdir {n.d}",)),
    "delete": lambda n: _Plan({n.a: n.w}, {}, (f"rm {n.a}",)),
    "rename": lambda n: _Plan({n.a: n.w}, {n.b: n.w}, (f"mv {n.a} {n.b}",)),
    "copy": lambda n: _Plan({n.a: n.w}, {n.a: n.w, n.b: n.w}, (f"cp {n.a} {n.b}",)),
    "write": lambda n: _Plan({}, {n.a: n.w}, (f"echo {n.w} > {n.a}",)),
    "move": lambda n: _Plan({n.a: n.w, n.d: None}, {n.d: None, f"{n.d}/{n.a}": n.w}, (f"mv {n.a} {n.d}",)),
    "lookup": lambda n: _Plan({n.a: n.b, n.b: n.w}, {n.a: n.b}, (f"cat {n.a}", f"rm {n.b}")),
    "nest": lambda n: _Plan({n.a: n.w}, {n.d: None, f"{n.d}/{n.a}": n.w}, (f"mkdir {n.d}", f"mv {n.a} {n.d}")),
}


def wordings() -> dict[str, Any]:
    return tomllib.loads(files(__package__).joinpath("shell_wordings.toml").read_text(encoding="utf-8"))


def names_of(split: Split) -> list[str]:
    """List a split's words for file names. No word belongs to two splits."""
    return str(wordings()["names"][split]).split()


def shell_tasks(split: Split, count: int | None, _: TaskSettings | None = None) -> list[Task]:
    """Generate a split's tasks, the same every time. Kinds take turns, and so do a kind's wordings."""
    words = wordings()
    pool = names_of(split)
    tasks = []
    for index in range(COUNTS[split] if count is None else count):
        kind = list(KINDS)[index % len(KINDS)]
        rng = random.Random(f"{split}/{index}")
        a, b, d, w, bystander = rng.sample(pool, 5)
        extension = rng.choice(EXTENSIONS)
        names = _Names(f"{a}.{extension}", f"{b}.{extension}", d, w)
        plan = KINDS[kind](names)
        choices = words[kind][split]
        wording = choices[index // len(KINDS) % len(choices)]
        untouched = {f"{bystander}.{extension}": bystander}  # so that `rm *` solves nothing
        tasks.append(
            Task(
                task_id=f"shell/{split}/{index}",
                instruction=wording.format(**vars(names)),
                files={path: text and f"{text}\n" for path, text in {**plan.before, **untouched}.items()},
                verifiers=(FinalState({**plan.after, **untouched}),),
                reference=Submission(answer="\n".join(plan.solution)),
                max_turns=len(plan.solution),
                answer_is_script=True,
                data={"kind": kind, "wording": wording, "solution": list(plan.solution)},
            )
        )
    return tasks
