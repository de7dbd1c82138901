"""Do dreaming and recall cost more as a history grows? The conversations share one namespace.

python benchmarks/memory/dreaming.py LOCOMO.json ...
"""

import sys
import time
from contextlib import closing
from pathlib import Path
from tempfile import TemporaryDirectory

from figures import record
from rolltap.memory.api import over
from rolltap.memory.bench.cases import read_cases
from rolltap.memory.bench.evidence import remember, shown_by_rolltap
from rolltap.memory.settings import MemorySettings
from rolltap.memory.store.file import MemoryFile

PARTS = 10
QUESTIONS = 10  # of each conversation


def main() -> None:
    conversations = read_cases([Path(name) for name in sys.argv[1:]]).conversations
    messages = [said for conversation in conversations for said in conversation.messages]
    size = len(messages) // PARTS
    costs = []
    with TemporaryDirectory() as folder, closing(MemoryFile(MemorySettings(file=Path(folder, "m.db")))) as memory_file:
        for part in range(PARTS):
            costs.append(remember(memory_file, "all", messages[part * size : (part + 1) * size]) / size)
            print(f"up to turn {(part + 1) * size}: {costs[-1]:.3f} CPU seconds a turn", flush=True)
        asks = [question.ask for conversation in conversations for question in conversation.questions[:QUESTIONS]]
        started = time.process_time()
        for ask in asks:
            shown_by_rolltap(memory_file, "all", ask)
        recall_seconds = (time.process_time() - started) / len(asks)
        superseded = sum(own.state != "current" for own in over(memory_file).records("all"))
    record(
        {
            "memory.dream_seconds.first_tenth": costs[0],
            "memory.dream_seconds.last_tenth": costs[-1],
            "memory.recall_seconds": recall_seconds,
            "memory.superseded": superseded,
        }
    )


if __name__ == "__main__":
    main()
