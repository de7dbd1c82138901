"""Chains of one sub-task: each link copies the file that the link before it made."""

import random
from itertools import pairwise

from rolltap.harness.tasks.base import Split, Task
from rolltap.harness.tasks.generated.shell import EXTENSIONS, names_of
from rolltap.harness.tasks.settings import TaskSettings
from rolltap.verifiers.base import Submission
from rolltap.verifiers.final_state import FinalState

COUNTS: dict[Split, int] = {"train": 800, "validation": 160, "heldout": 160}


def chain_tasks(split: Split, count: int | None, settings: TaskSettings) -> list[Task]:
    """Generate a split's chains, the same every time. Lengths take turns."""
    pool = names_of(split)
    tasks = []
    for index in range(COUNTS[split] if count is None else count):
        rng = random.Random(f"chains/{split}/{index}")
        length = settings.lengths[index % len(settings.lengths)]
        words = [f"{word}{lap or ''}" for lap in range(length // len(pool) + 1) for word in pool]
        extension = rng.choice(EXTENSIONS)
        text = rng.choice(pool)
        paths = [f"{word}.{extension}" for word in rng.sample(words, length + 1)]
        tasks.append(
            Task(
                task_id=f"chains/{split}/{index}",
                instruction="Copy " + ", then copy ".join(f"{a} to {b}" for a, b in pairwise(paths)) + ".",
                files={paths[0]: f"{text}\n"},
                verifiers=(FinalState(dict.fromkeys(paths, text)),),
                reference=Submission(answer="\n".join(f"cp {a} {b}" for a, b in pairwise(paths))),
                max_turns=length,  # one for each link, so a wrong command cannot be made good
                answer_is_script=True,
                data={"length": length},
                metadata={"length": length},
            )
        )
    return tasks
