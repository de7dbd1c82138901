"""Domains that look the same and need different actions.

Earlier conversations told each station's lever, and told of every move between stations. The task itself is the same
at all of them: the agent asks itself where it is, and then which lever to pull there.
"""

import random
from collections.abc import Callable

from rolltap.memory.api import over
from rolltap.memory.bank import Bank
from rolltap.memory.bench.reader import Reader, dialogue, first_named
from rolltap.memory.quoting import estimate
from rolltap.memory.types import Visit
from rolltap.memory.visits import recall
from rolltap.traces.figures import Figure, Table, Tables, rate

DOMAINS = (2, 4, 8, 16)
TRIALS = 48  # for each count of domains: rounds that visit each once, with new stations and levers in each round
ENOUGH = 0.8

_STATIONS = "Alder Brook Cedar Dune Ember Fjord Glacier Heath Island Jasper Kestrel Lagoon Mesa Nimbus Orchard Prairie"
_LEVERS = "red green blue yellow black white orange purple pink brown silver golden wooden copper glass rubber"
RULE = "At {} station, pulling the {} lever stops the alarm."
MOVE = "I am now posted at {} station."
WHERE = "At which station am I posted?"
WHICH = "The levers are: {}. {} Which lever stops the alarm at this station?"


def measure(bank: Bank, reader: Reader, progress: Callable[[str], None]) -> Tables:
    table: Table = {}
    for domains in DOMAINS:
        progress(f"{domains} domains")
        rates = {kept: _success(bank, reader, domains, kept) for kept in (0, domains // 2, domains)}
        enough = (kept + 1 for kept, figure in rates.items() if figure and figure.value >= ENOUGH)
        columns = dict(zip(("no memory", "half the levers kept", "all kept"), rates.values(), strict=True))
        table[str(domains)] = {
            "chance": f"{1 / domains:.1%}",
            **columns,
            f"current records for {ENOUGH:.0%}": next(enough, None),
        }
    return {"Success, by the number of domains": table}


def _success(bank: Bank, reader: Reader, domains: int, kept: int) -> Figure | None:
    """With the levers of `kept` stations in memory. With 0, there is no memory at all."""
    draw, memory, solved = random.Random(domains), over(bank), list[bool]()

    def shown(namespace: str, text: str) -> str:
        visit = Visit(namespace=namespace, episode_id="", writes=False)
        return (recall(bank, visit, text, (), estimate, trial=True).text if kept else "") + text

    for turn in range(TRIALS // domains):
        rules = dict(zip(draw.sample(_STATIONS.split(), domains), draw.sample(_LEVERS.split(), domains), strict=True))
        namespace, levers = f"stations-{domains}-{kept}-{turn}", sorted(rules.values())
        for rule in list(rules.items())[:kept]:
            memory.write(namespace, RULE.format(*rule))
        route, asked = draw.sample(list(rules), domains), []
        for station in route:
            if kept:
                memory.write(namespace, MOVE.format(station))
            asked.append(dialogue(shown(namespace, WHERE)))
        places = (reply.text.strip() for reply in reader.answers(asked))
        replies = reader.answers([dialogue(shown(namespace, WHICH.format(", ".join(levers), at))) for at in places])
        solved += [first_named(reply.text, levers) == rules[at] for reply, at in zip(replies, route, strict=True)]
    return rate(solved)
