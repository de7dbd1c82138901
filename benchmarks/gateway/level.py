"""Whether a call's cost stays level as episodes age and multiply, and whatever its text. On loopback alone.

python benchmarks/gateway/level.py MODEL_FOLDER [truncating] [many] [texts] [--scale 10]

CPU is the gateway's process time, with all its threads. With PYTHONPATH set, the gateway is the rolltap found there.
"""

import argparse
import asyncio
import base64
import random

import aiohttp
import uvloop

from figures import record, row, table
from load import Load
from servers import Server, started
from workload import KEY, TURN_CHARS, corpus, excerpt

KEPT_TURNS = 20
LONG_TURN_CHARS = 5000  # 20 turns make about 33,000 tokens
TURNS = 120
AGENTS = 256
TASK_CHARS = 40_000  # about 12,000 tokens
ROUNDS = 5
AT_ONCE = 16
TEXT_BYTES = 1_000_000


def session() -> aiohttp.ClientSession:
    headers = {"Content-Type": "application/json", "Authorization": f"Bearer {KEY}"}
    return aiohttp.ClientSession(headers=headers, timeout=aiohttp.ClientTimeout(total=None))


def chat_url(server: Server, episode: object) -> str:
    return server.url.format(episode) + "/chat/completions"


async def truncating(server: Server, scale: int) -> dict[str, float]:
    """One agent that keeps its last 20 turns. It is measured in fifths, from the turn at which it first drops one."""
    table("turns", "CPU ms a call", "MB")
    load, messages, costs = Load(server.url, stream=False), [], []
    fifth = (TURNS * scale - KEPT_TURNS) // 5

    async def take(turns: range) -> None:
        for turn in turns:
            del messages[: -2 * (KEPT_TURNS - 1)]
            await load.turn(http, chat_url(server, "truncating"), messages, excerpt(2 * turn, LONG_TURN_CHARS))

    async with session() as http:
        await take(range(KEPT_TURNS))
        for start in range(KEPT_TURNS, KEPT_TURNS + 5 * fifth, fifth):
            before = server.cpu_seconds()
            await take(range(start, start + fifth))
            costs.append(1000 * (server.cpu_seconds() - before) / fifth)
            row(f"{start + 1} to {start + fifth}", costs[-1], round(server.megabytes()))
    return {"first_cpu_ms": costs[0], "last_cpu_ms": costs[-1], "megabytes": server.megabytes()}


async def many(server: Server, scale: int) -> dict[str, float]:
    """Agents with long prompts take turns, so that each is the least recently used when it calls."""
    table("agents", "round", "CPU ms a call", "MB")
    load, costs = Load(server.url, stream=False), []
    histories: list[list[bytes]] = [[] for _ in range(AGENTS * scale)]

    async def take_turns(agents: range, turn: int) -> None:
        for agent in agents:
            said = excerpt(15 * agent + turn, TURN_CHARS if turn else TASK_CHARS)
            await load.turn(http, chat_url(server, agent), histories[agent], f"Agent {agent}: {said}")

    async with session() as http:
        for turn in range(ROUNDS):
            before = server.cpu_seconds()
            await asyncio.gather(*(take_turns(range(at, len(histories), AT_ONCE), turn) for at in range(AT_ONCE)))
            costs.append(1000 * (server.cpu_seconds() - before) / len(histories))
            row(len(histories), turn + 1, costs[-1], round(server.megabytes()))
    return {"second_cpu_ms": costs[1], "last_cpu_ms": costs[-1], "megabytes": server.megabytes()}


async def texts(server: Server, scale: int) -> dict[str, float]:
    """One long message, while another agent makes short calls. Only the waits depend on the machine's load."""
    size, rng = TEXT_BYTES * scale, random.Random(0)
    kinds = {
        "words": (corpus() * scale)[:size],
        "spaces": " " * size,
        "newlines": "\n" * size,
        "tabs": "\t" * size,
        "blank lines": (" " * 79 + "\n") * (size // 80),
        "mixed white space": "".join(rng.choices([" " * 40, " " * 7, "\n", "\t"], k=size // 12)),
        "one letter": "a" * size,
        "one digit": "7" * size,
        "punctuation": "=" * size,
        "base64": base64.b64encode(rng.randbytes(size * 3 // 4)).decode(),
        "CJK": "".join(map(chr, rng.choices(range(0x4E00, 0x9FA0), k=size // 3))),
        "emoji": "😀" * (size // 4),
    }
    table("text", "status", "CPU s", "longest other call, s")
    figures = {}

    async def send(kind: str) -> int:
        body = {"messages": [{"role": "user", "content": kinds[kind]}]}
        async with http.post(chat_url(server, kind.replace(" ", "-")), json=body) as response:
            await response.read()
            return response.status

    async with session() as http:
        for kind in kinds:
            others, before = Load(server.url, stream=False), server.cpu_seconds()
            long_call = asyncio.create_task(send(kind))
            while not long_call.done():
                await others.turn(http, chat_url(server, "other"), [], "Hello")
                await asyncio.wait([long_call], timeout=0.05)
            cpu = figures[f"{kind.replace(' ', '_')}_cpu_seconds"] = server.cpu_seconds() - before
            row(kind, await long_call, cpu, max(others.seconds))
    return figures


def main() -> None:
    parts = {part.__name__: part for part in (truncating, many, texts)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(parts)}. By default, all")
    parser.add_argument("--scale", type=int, default=1, help="multiplies the turns, the agents and the texts' size")
    asked = parser.parse_args()
    if unknown := set(asked.parts) - set(parts):
        parser.error(f"{unknown.pop()} is not one of {', '.join(parts)}")
    figures = {}
    with started("engine", asked.model) as engine:
        for name in asked.parts or parts:
            with started("rolltap", asked.model, engine.root) as server:
                measured = uvloop.run(parts[name](server, asked.scale))
            figures |= {f"{name}_x{asked.scale}_{key}": value for key, value in measured.items()}
    record(figures)


if __name__ == "__main__":
    main()
