"""Itineraries: a city for each day, under rules that tie days together. Coupling is the share of pairs with a rule."""

import random
from itertools import combinations

from rolltap.harness.tasks.base import Split, Task
from rolltap.harness.tasks.settings import TaskSettings
from rolltap.verifiers.base import Submission
from rolltap.verifiers.smt.allocation import Allocation, Rule

COUNTS: dict[Split, int] = {"train": 800, "validation": 160, "heldout": 160}
DAYS = ("Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday")
CITIES = {
    "train": "Rome Paris Berlin Madrid Vienna Prague Dublin Athens Tokyo Cairo Boston Denver Sydney Toronto",
    "validation": "Oslo Lima Milan Geneva Seoul Dallas Munich Naples Delhi Perth",
    "heldout": "Lisbon Warsaw Zurich Venice Osaka Austin Nairobi Miami Havana Leeds",
    "examples": "London Moscow Chicago Beijing Bern Kyoto",
}


def itinerary_tasks(split: Split, count: int | None, settings: TaskSettings) -> list[Task]:
    """Generate a split's itineraries, the same every time. Couplings take turns."""
    days = DAYS[: settings.days]
    shown = [_drawn(days, coupling, "examples", at) for at, coupling in enumerate((0.5, 1))]
    examples = tuple((_instruction(example), answer) for example, answer in shown)
    tasks = []
    for index in range(COUNTS[split] if count is None else count):
        coupling = settings.couplings[index % len(settings.couplings)]
        allocation, solution = _drawn(days, coupling, split, index)
        tasks.append(
            Task(
                task_id=f"itineraries/{split}/{index}",
                instruction=_instruction(allocation),
                verifiers=(allocation,),
                reference=Submission(answer=solution),
                examples=examples,
                data={"coupling": coupling},
                metadata={"coupling": coupling},
            )
        )
    return tasks


def _drawn(days: tuple[str, ...], coupling: float, pool: str, index: int) -> tuple[Allocation, str]:
    """Draw a problem and its solution. Each day has two of the same three cities, so any rule can be broken."""
    rng = random.Random(f"itineraries/{pool}/{index}")
    cities = rng.sample(CITIES[pool].split(), 3)
    pairs = list(combinations(days, 2))
    options = {day: tuple(rng.sample(cities, 2)) for day in days}
    chosen = {day: rng.choice(options[day]) for day in days}
    tied = sorted(rng.sample(range(len(pairs)), round(coupling * len(pairs))))
    rules = tuple(Rule(a, b, chosen[a] == chosen[b]) for a, b in (pairs[at] for at in tied))
    solution = ", ".join(f"{day}: {city}" for day, city in chosen.items())
    return Allocation(options, rules), solution


def _instruction(allocation: Allocation) -> str:
    days = (f"{day} can be {' or '.join(cities)}." for day, cities in allocation.options.items())
    return " ".join(["Pick one city for each day.", *days, *map(str, allocation.rules)])
