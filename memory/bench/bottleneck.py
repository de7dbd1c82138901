"""Domains that look the same and need different actions.

Earlier conversations told each station's lever, and told of every move between stations. The task itself is the same
at all of them: the agent asks itself where it is, and then which lever to pull there.
"""

import random
from collections.abc import Callable, Sequence

from rolltap.core.chat_client import Messages
from rolltap.core.figures import Figure, Table, Tables, rate
from rolltap.memory.api import over
from rolltap.memory.bench.control import FIXED, practise, prompts
from rolltap.memory.bench.mixed_tasks import Task
from rolltap.memory.bench.reader import Reader
from rolltap.memory.store.file import MemoryFile

NAMESPACE = "stations"
DOMAINS = (2, 4, 8, 16)
TRIALS = 48  # for each count of domains: rounds that visit each once, with new stations and levers in each round
ENOUGH = 0.8
PRACTICE = 64  # scored episodes for each count of domains, on other rules than are measured

_STATIONS = "Alder Brook Cedar Dune Ember Fjord Glacier Heath Island Jasper Kestrel Lagoon Mesa Nimbus Orchard Prairie"
_LEVERS = "red green blue yellow black white orange purple pink brown silver golden wooden copper glass rubber"
RULE = "At {} station, pulling the {} lever stops the alarm."
MOVE = "I am now posted at {} station."
WHERE = "At which station am I posted?"
WHICH = "The levers are: {}. {} Which lever stops the alarm at this station?"


def measure(memory_file: MemoryFile, reader: Reader, progress: Callable[[str], None]) -> Tables:
    progress("the controller practises")
    _practise(memory_file, reader)
    table: Table = {}
    for domains in DOMAINS:
        progress(f"{domains} domains")
        [none] = _success(memory_file, reader, domains, 0, ["nothing"])
        [half] = _success(memory_file, reader, domains, domains // 2, ["controller"])
        whole, untaught = _success(memory_file, reader, domains, domains, ["controller", "fill"])
        enough = (kept + 1 for kept, own in ((domains // 2, half), (domains, whole)) if own and own.value >= ENOUGH)
        table[str(domains)] = {
            "chance": f"{1 / domains:.1%}",
            "no memory": none,
            "half the levers kept": half,
            "all kept": whole,
            "all kept, before any score": untaught,
            f"current records for {ENOUGH:.0%}": next(enough, None),
        }
    return {"Success, by the number of domains": table}


def _new_rules(memory_file: MemoryFile, draw: random.Random, domains: int, kept: int) -> dict[str, str]:
    """Each station's lever. Memory then holds `kept` of them, and what its controller has learnt."""
    memory = over(memory_file)
    if earlier := [record.id for record in memory.records(NAMESPACE)]:
        memory.forget(NAMESPACE, ids=earlier)
    rules = dict(zip(draw.sample(_STATIONS.split(), domains), draw.sample(_LEVERS.split(), domains), strict=True))
    for rule in list(rules.items())[:kept]:
        memory.write(NAMESPACE, RULE.format(*rule))
    return rules


def _which(rules: dict[str, str], station: str, place: str) -> Task:
    levers = tuple(sorted(rules.values()))
    return Task("lever", WHICH.format(", ".join(levers), place), (rules[station],), levers)


def _practise(memory_file: MemoryFile, reader: Reader) -> None:
    draw = random.Random("practice")
    for domains in DOMAINS:
        rules = _new_rules(memory_file, draw, domains, domains)
        tasks = [_which(rules, station, f"At {station} station.") for station in rules]
        reader.answers(
            [prompt for action in FIXED for prompt in prompts(memory_file, NAMESPACE, tasks, action)]
        )  # in a batch
        for episode in range(PRACTICE):
            practise(memory_file, reader, NAMESPACE, draw.choice(tasks), f"{domains}-{episode}")


def _success(
    memory_file: MemoryFile, reader: Reader, domains: int, kept: int, strategies: Sequence[str]
) -> list[Figure | None]:
    """Of each strategy, with the levers of `kept` stations in memory. With 0, there is no memory at all."""
    draw, solved = random.Random(domains), {strategy: list[bool]() for strategy in strategies}
    for _ in range(TRIALS // domains):
        rules, asked = (
            _new_rules(memory_file, draw, domains, kept),
            {strategy: list[Messages]() for strategy in strategies},
        )
        for station in (route := draw.sample(list(rules), domains)):
            if kept:
                over(memory_file).write(NAMESPACE, MOVE.format(station))
            for strategy in strategies:
                asked[strategy] += prompts(memory_file, NAMESPACE, [Task("place", WHERE, ())], strategy)
        for strategy in strategies:
            places = zip(route, reader.answers(asked[strategy]), strict=True)
            tasks = [_which(rules, station, place.text.strip()) for station, place in places]
            replies = reader.answers(prompts(memory_file, NAMESPACE, tasks, strategy))
            solved[strategy] += [task.is_solved(reply.text) for task, reply in zip(tasks, replies, strict=True)]
    return [rate(own) for own in solved.values()]
