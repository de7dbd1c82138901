"""The controller against each fixed strategy. It learns on one split, and all are measured on the other."""

import random
from collections.abc import Callable, Sequence
from statistics import fmean
from typing import NamedTuple

from rolltap.core.chat_client import Messages
from rolltap.core.figures import Table, Tables, gain, rate
from rolltap.memory import bandit
from rolltap.memory.api import over
from rolltap.memory.bench.mixed_tasks import Task, material
from rolltap.memory.bench.reader import Reader, dialogue
from rolltap.memory.episodes import learn, recall
from rolltap.memory.recall.prompt_block import estimate
from rolltap.memory.store.file import MemoryFile
from rolltap.memory.types import EpisodeMemory
from rolltap.traces.types import Message

NAMESPACE = "mixed"
CURVE = (0, 50, 100, 200, 400, 800, 1600)  # scored episodes
FIXED = [action for action in bandit.ACTIONS if action not in ("dream", "shelve")]  # here, they are recall_4


class Result(NamedTuple):
    solved: list[bool]
    tokens: float

    def row(self) -> dict[str, object]:
        return {"success": rate(self.solved), "mean prompt tokens": round(self.tokens, 1) or None}


def fill(memory_file: MemoryFile, splits: Sequence[str]) -> None:
    for made in map(material, splits):
        for text in made.statements:
            over(memory_file).write(NAMESPACE, text, at="2026-01-05")
        for task, answer in made.lessons:
            learn(
                memory_file,
                EpisodeMemory(namespace=NAMESPACE, episode_id=task),
                1,
                task,
                [Message("assistant", answer)],
            )


def prompts(memory_file: MemoryFile, namespace: str, tasks: Sequence[Task], strategy: str) -> list[Messages]:
    settings, episode = memory_file.settings, EpisodeMemory(namespace=namespace, episode_id="", writes=False)
    memory_file.settings = settings.model_copy(update={"strategy": strategy})
    try:
        return [
            dialogue(recall(memory_file, episode, task.ask, (), estimate, trial=True).text + task.ask) for task in tasks
        ]
    finally:
        memory_file.settings = settings


def tried(memory_file: MemoryFile, reader: Reader, tasks: Sequence[Task], strategy: str) -> Result:
    replies = reader.answers(prompts(memory_file, NAMESPACE, tasks, strategy))
    solved = [task.is_solved(reply.text) for task, reply in zip(tasks, replies, strict=True)]
    return Result(solved, fmean(reply.prompt_tokens for reply in replies))


def practise(memory_file: MemoryFile, reader: Reader, namespace: str, task: Task, episode_id: str) -> None:
    """It keeps no lesson, so that every strategy is measured on the same records."""
    episode = EpisodeMemory(namespace=namespace, episode_id=episode_id, explores=True)
    (reply,) = reader.answers([dialogue(recall(memory_file, episode, task.ask, (), estimate).text + task.ask)])
    bandit.learn(memory_file.namespace(namespace), episode_id, float(task.is_solved(reply.text)), None)


def measure(memory_file: MemoryFile, reader: Reader, progress: Callable[[str], None], split: str = "test") -> Tables:
    progress("storing the mixed tasks' records")
    fill(memory_file, sorted({"train", split}))
    train, test, fixed = material("train").tasks, material(split).tasks, dict[str, Result]()
    for action in FIXED:
        progress(f"strategy {action}")
        reader.answers(
            prompts(memory_file, NAMESPACE, train, action)
        )  # in batches, which the practice would ask for one by one
        fixed[action] = tried(memory_file, reader, test, action)
    draw, curve = random.Random(0), dict[int, Result]()
    for episode in range(CURVE[-1] + 1):
        if episode in CURVE:
            progress(f"the controller, after {episode} episodes")
            curve[episode] = tried(memory_file, reader, test, "controller")
        practise(memory_file, reader, NAMESPACE, draw.choice(train), str(episode))
    ours, best = curve[CURVE[-1]], max(fixed, key=lambda action: (sum(fixed[action].solved), -fixed[action].tokens))
    results = fixed | {"controller": ours}
    table: Table = {name: result.row() for name, result in results.items()}
    for kind in dict.fromkeys(task.kind for task in test):
        for name, result in results.items():
            table[name][kind] = sum(ok for ok, task in zip(result.solved, test, strict=True) if task.kind == kind)
    saved = f"{ours.tokens / fixed[best].tokens - 1:+.1%}" if ours.tokens else None
    table[f"controller less {best}"] = {"success": gain(ours.solved, fixed[best].solved), "mean prompt tokens": saved}
    return {"Mixed tasks": table, "The controller, by scored episodes": {str(at): curve[at].row() for at in curve}}
