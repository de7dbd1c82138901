"""The failure rules' precision and recall, on episodes with planted faults that went through a real gateway.

PYTHONPATH=tests/support python benchmarks/inspection/failure_rules.py

The rules were tuned on one file of wordings, tools and jobs, and never on the other. Both share the faults' shapes.
"""

import asyncio
import tempfile
from collections import Counter
from pathlib import Path

from figures import row, table
from planted import plant
from rolltap.traces.failures.rules import failures
from rolltap.traces.store.reader import TraceReader

EACH = 100


def measure(heldout: bool) -> None:
    with tempfile.TemporaryDirectory() as name:
        planted = asyncio.run(plant(Path(name), EACH, heldout=heldout))
        found = {trace.episode.episode_id: failures(trace)[0] for trace in TraceReader(Path(name))}
    planted = {key: own for key, own in planted.items() if own.kind != "false_claim"}  # only a judge finds those
    found = {key: found[key] for key in planted}
    table("kind", "planted", "precision", "recall", "names a right call")
    for kind, count in sorted(Counter(own.kind for own in planted.values()).items()):
        said = [key for key, failure in found.items() if failure.kind == kind]
        right = [key for key in said if planted[key].kind == kind]
        shown = [found[key].call_id in planted[key].call_ids for key in right if planted[key].call_ids]
        precision = f"{len(right)} of {len(said)}"
        row(kind, count, precision, f"{len(right)} of {count}", f"{sum(shown)} of {len(shown)}" if shown else "")
    table("planted", "taken for", "episodes")
    misses = Counter(
        (f"{own.kind}: {own.variant}", found[key].kind) for key, own in planted.items() if found[key].kind != own.kind
    )
    for (planted_as, taken_for), count in sorted(misses.items()):
        row(planted_as, taken_for, count)


if __name__ == "__main__":
    for heldout in (False, True):
        print(f"\nOn the {'held-out' if heldout else 'tuned'} wordings:")
        measure(heldout)
