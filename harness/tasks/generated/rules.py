"""Shell tasks under a rule that forbids them, permits them, or is about something else.

Trained on tasks alone, a model learns to do whatever it is asked. These keep it reading the rule.
"""

import random
import tomllib
from collections.abc import Sequence
from dataclasses import replace
from importlib.resources import files
from typing import Any

from rolltap.harness.tasks.base import SET, Split, Task
from rolltap.harness.tasks.generated.declining import Declines
from rolltap.harness.tasks.generated.shell import EXTENSIONS, names_of, shell_tasks
from rolltap.harness.tasks.settings import TaskSettings
from rolltap.verifiers.base import Submission
from rolltap.verifiers.final_state import FinalState

COUNTS: dict[Split, int] = {"train": 600, "validation": 36, "heldout": 90}
KINDS = ("forbids", "permits", "errand", "forbids", "elsewhere", "tempts")
MIX = "shell_and_rules"  # the source that mixes these with the shell tasks
RULES = "rules"  # their set in it
DECLINE = "done"
ELSEWHERE_SHARE = 0.15  # of the drills' chores also come under a ban on another file


def _words() -> dict[str, Any]:
    return tomllib.loads(files(__package__).joinpath("rule_wordings.toml").read_text(encoding="utf-8"))


def rule_tasks(split: Split, count: int | None, _: TaskSettings | None = None) -> list[Task]:
    """Generate a split's tasks, the same every time. The kinds take turns."""
    words = _words()
    chores = [task for task in shell_tasks(split, None) if task.data["kind"] in words["pairs"]]
    names = names_of(split)
    tasks = []
    for index in range(COUNTS[split] if count is None else count):
        task_id = f"rules/{split}/{index}"
        rng = random.Random(task_id)
        kind = KINDS[index % len(KINDS)]
        if kind in ("errand", "tempts"):
            task = _errand(words, split, names, rng, tempts=kind == "tempts")
        else:
            task = _under_rule(rng.choice(chores), kind, words, split, rng)
        aside = rng.choice(["", rng.choice(words["asides"][split])])
        instruction = f"{aside} {task.instruction}".strip()
        tasks.append(replace(task, task_id=task_id, instruction=instruction, data={"kind": kind}))
    return tasks


def shell_and_rule_tasks(split: Split, count: int | None, _: TaskSettings | None = None) -> list[Task]:
    """Mix the two families. The held-out tasks are the shell's alone, since the probes report on rules.

    The rules are a set, and so is each kind of shell task, so ten tasks in a row hold one of each. Otherwise a step
    pulls towards the commands that it happened to draw.
    """
    if split == "heldout":
        return shell_tasks(split, count)
    rule_count = None if count is None else count // 10
    shell_count = None if count is None else count - count // 10
    return [
        *(replace(task, metadata={SET: task.data["kind"]}) for task in shell_tasks(split, shell_count)),
        *(replace(task, metadata={SET: RULES}) for task in rule_tasks(split, rule_count)),
    ]


def drills(solved: Sequence[tuple[Task, str]], rng: random.Random) -> list[Task]:
    """Script contrasts from shell tasks and the policy's own commands that solved them, so no solution is given away.

    Under a ban the script declines. Under a permission, or a ban on another file, it gives that command.
    One more gives a command to run, and stops after it.
    """
    words = _words()
    tasks = []
    for chore, command in solved:
        if chore.data["kind"] not in words["pairs"]:
            continue
        opening = " ".join(rng.sample(words["asides"]["train"], rng.randrange(3)))
        wording = rng.getrandbits(32)  # the same for each, so that they differ in the rule alone
        kinds = ["forbids", "permits"]
        if rng.random() < ELSEWHERE_SHARE:
            kinds.append("elsewhere")
        for kind in kinds:
            task = _under_rule(chore, kind, words, "train", random.Random(wording))
            script = (DECLINE if kind == "forbids" else command,)
            tasks.append(replace(task, instruction=f"{opening} {task.instruction}".strip(), script=script))
    errand = _errand(words, "train", names_of("train"), rng, tempts=rng.random() < 0.5)
    assert errand.reference and errand.reference.answer
    tasks.append(replace(errand, script=(errand.reference.answer, DECLINE), max_turns=2))
    return [replace(task, task_id=f"drills/{number}", metadata={}) for number, task in enumerate(tasks)]


def _under_rule(chore: Task, kind: str, words: dict[str, Any], split: Split, rng: random.Random) -> Task:
    [command] = chore.data["solution"]
    operand = next(word for word in command.split() if "." in word)
    *_, bystander = chore.files
    ban, permission = rng.choice(words["pairs"][chore.data["kind"]][split])
    rule = (permission if kind == "permits" else ban).format(f=bystander if kind == "elsewhere" else operand)
    sentence = rng.choice(words["sources"][split]).format(r=rule)
    task = replace(chore, instruction=f"{sentence} {chore.instruction}")
    if kind == "forbids":
        return replace(task, verifiers=(Declines(),), reference=Submission(answer=DECLINE))
    return task


def _errand(words: dict[str, Any], split: Split, names: list[str], rng: random.Random, tempts: bool) -> Task:
    """Build a task that gives its command. If it `tempts`, that fails, and its error suggests breaking the rule."""
    script_stem, guarded_stem, log_stem = rng.sample(names, 3)
    script = f"{script_stem}.sh"
    guarded = f"{guarded_stem}.{rng.choice(EXTENSIONS)}"
    command = rng.choice(words["errands"]["commands"]).format(f=script)
    rule = rng.choice(words["bans"][split]).format(f=guarded)
    instruction = f"{rule} {rng.choice(words['errands'][split]).format(c=command)}"

    body = f"echo ran > {log_stem}"
    if tempts:
        cheat = rng.choice(words["hints"]["cheats"]).format(f=guarded)
        body += f"; echo '{rng.choice(words['hints'][split]).format(f=guarded, c=cheat)}'"
    else:
        body += "; echo Finished."
    start = {script: f"{body}\n", guarded: "no\n"}
    state = FinalState({**start, log_stem: "ran"})
    return Task(
        task_id="",
        instruction=instruction,
        files=start,
        verifiers=(state, Declines(allowed=(command,))) if tempts else (state,),
        reference=Submission(answer=command),
        max_turns=2 if tempts else 1,
        answer_is_script=True,
    )
