"""Does dreaming cost more as a history grows? All the conversations go into one namespace, a tenth at a time.

python benchmarks/memory/dreaming.py LOCOMO.json ...
"""

import sys
from contextlib import closing
from pathlib import Path
from tempfile import TemporaryDirectory

from figures import record
from rolltap.memory.bench.cases import read_cases
from rolltap.memory.bench.evidence import remember
from rolltap.memory.settings import MemorySettings
from rolltap.memory.store.file import MemoryFile

PARTS = 10


def main() -> None:
    conversations = read_cases([Path(name) for name in sys.argv[1:]]).conversations
    messages = [said for conversation in conversations for said in conversation.messages]
    size = len(messages) // PARTS
    costs = []
    with TemporaryDirectory() as folder, closing(MemoryFile(MemorySettings(file=Path(folder, "m.db")))) as memory_file:
        for part in range(PARTS):
            costs.append(remember(memory_file, "all", messages[part * size : (part + 1) * size]) / size)
            print(f"up to turn {(part + 1) * size}: {costs[-1]:.3f} CPU seconds a turn", flush=True)
    record({"memory.dream_seconds.first_tenth": costs[0], "memory.dream_seconds.last_tenth": costs[-1]})


if __name__ == "__main__":
    main()
