"""One store, and five kinds of task that want different things of it. The two splits share no wording or subject."""

import random
import tomllib
from pathlib import Path
from typing import NamedTuple

from rolltap.memory.bench.reader import first_named

WORDING = Path(__file__).with_suffix(".toml")


class Task(NamedTuple):
    kind: str
    ask: str
    needed: tuple[str, ...]  # all of them
    rivals: tuple[str, ...] = ()  # none may come before

    def is_solved(self, text: str) -> bool:
        return all(first_named(text, (name, *self.rivals)) == name for name in self.needed)


class Material(NamedTuple):
    statements: list[str]
    lessons: list[tuple[str, str]]  # a task, and the answer that solved it
    tasks: list[Task]


def material(split: str) -> Material:
    """In each wording, the last text is the question."""
    data, draw, made = tomllib.loads(WORDING.read_text()), random.Random(split), Material([], [], [])
    towns, things, words = (tuple(data[name].split()) for name in ("towns", "things", "words"))
    own = data[split]
    for subject, person, known in zip(*(own[name].split() for name in ("subjects", "people", "known")), strict=True):
        number, packed = str(draw.randrange(1000, 10000)), tuple(draw.sample(things, 3))
        word, town, (topic, answer) = draw.choice(words), draw.choice(towns), known.split("=")
        told = [(own["fact"][0], number), *((own["several"][0], thing) for thing in packed)]
        told += [(hop, town) for hop in own["hops"][:2]]
        made.statements.extend(text.format(subject=subject, person=person, value=value) for text, value in told)
        made.statements.append(own["general"][0].format(subject=topic, value=draw.choice(towns)))
        made.lessons.append((own["procedure"][0].format(subject=subject), own["procedure"][1].format(value=word)))
        made.tasks.extend(
            [
                Task("one fact", own["fact"][-1].format(subject=subject), (number,)),
                Task("several", own["several"][-1].format(subject=subject), packed),
                Task("procedure", own["procedure"][-1].format(subject=subject), (word,), words),
                Task("two hops", own["hops"][-1].format(subject=subject), (town,), towns),
                Task("general", own["general"][-1].format(subject=topic), (answer,), towns),
            ]
        )
    return made
