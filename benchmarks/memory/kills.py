"""`kill -9` a gateway, again and again, while it takes writes or dreams. Then look for all that it acknowledged."""

import json
import random
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from http.client import HTTPException
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory
from urllib.error import HTTPError
from urllib.request import Request, urlopen

import scripted
from figures import record
from processes import serving
from rolltap.gateway.recall.dreamer import IDLE_SECONDS
from rolltap.memory.api import over
from rolltap.memory.settings import MemorySettings
from rolltap.memory.store.file import MemoryFile

KILLS, WRITERS = 10, 4
OPTIONS = "--model", scripted.MODEL, "--engine-kind", f"{scripted.__file__}:open_engine", "--memory", "m.db"


def main() -> None:
    draw, numbers, acknowledged = random.Random(0), count(), list[str]()

    def write(url: str, until: float) -> None:
        """By the route and by a model call in turn, each in a namespace of its own, so that none merges."""
        with suppress(OSError, HTTPException):
            while time.monotonic() < until:
                text = f"My locker number is {(number := next(numbers))}."
                path, body = f"/memory/n{number}/records", dict[str, object](text=text)
                if number % 2:
                    path, body = f"/m/n{number}/v1/chat/completions", {"messages": [scripted.user(text)]}
                try:
                    with urlopen(Request(url + path, json.dumps(body).encode())) as response:
                        response.read()
                except HTTPError as error:
                    raise RuntimeError(f"{path} was refused") from error
                acknowledged.append(text)

    with TemporaryDirectory() as folder:
        for kill in range(KILLS):
            with serving(*OPTIONS, cwd=folder) as (process, url), ThreadPoolExecutor(WRITERS) as pool:
                writers = [pool.submit(write, url, time.monotonic() + 2) for _ in range(WRITERS)]
                time.sleep(draw.uniform(0.3, 1.9) + (kill % 2) * (3 + IDLE_SECONDS))  # every other one, as it dreams
                process.kill()
            for writer in writers:
                writer.result()
        with closing(MemoryFile(MemorySettings(file=Path(folder, "m.db")))) as memory_file:
            assert memory_file.db.value("PRAGMA integrity_check") == "ok"
            waiting = memory_file.db.value("SELECT count(*) FROM chores")
            for namespace in over(memory_file).namespaces():
                over(memory_file).dream(namespace)
            kept = Counter(memory_file.db.column("SELECT text FROM records"))
    record(
        {
            "memory.kills": KILLS,
            "memory.acknowledged_writes": len(acknowledged),
            "memory.left_to_dream": waiting,
            "memory.lost_writes": sum(text not in kept for text in acknowledged),
            "memory.doubled_writes": sum(times > 1 for times in kept.values()),
        }
    )


if __name__ == "__main__":
    main()
