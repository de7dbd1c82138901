"""The gateway beside a bare relay, rllm-model-gateway and the LiteLLM proxy. `make bench` runs it, on loopback alone.

python benchmarks/gateway/run.py MODEL_FOLDER [cost] [workers] [disk] [streams] [memory] [ready]

RLLM_PYTHON names the Python of an environment with another build of rLLM's gateway. LiteLLM runs if it is installed.
"""

import asyncio
import os
import resource
import sqlite3
import sys
import time
from collections.abc import Iterator
from contextlib import closing
from statistics import fmean, median, quantiles

import aiohttp
import psutil
import uvloop

from figures import record, row, table
from load import Load
from rolltap.traces.samples import chains
from rolltap.traces.store.reader import TraceReader
from servers import PEERS, Server, rllm_version, started
from workload import SAMPLED, TURNS

CLIENTS = 16
SECONDS = 15  # at least, for each figure of cost
LITELLM = ("litellm", "litellm_ids")  # the second asks for ids and log-probabilities
PROGRAMS = ("relay", "rolltap", "rllm", *(LITELLM if (PEERS / "litellm").exists() else ()))
MODES = {"whole": (False, 0.0), "streamed": (True, 0.0), "paced": (True, 0.01)}  # streamed? seconds between tokens
COMPARED = {"whole": PROGRAMS, "streamed": PROGRAMS[:4], "paced": PROGRAMS[:3]}  # LiteLLM takes minutes to stream

Figures = Iterator[tuple[str, float]]


async def pace(engine: Server, **settings: float) -> None:
    async with aiohttp.ClientSession() as http, http.post(f"{engine.root}/pace", json=settings) as response:
        response.raise_for_status()


async def sustained(url: str, stream: bool, clients: int, seconds: float, turns: int = TURNS) -> Load:
    load, began = Load(url, stream), time.monotonic()
    while time.monotonic() - began < seconds:
        await load.run(clients, turns=turns)
    return load


def recorded(name: str, server: Server, calls: int) -> float:
    """Checks that a stopped program stored every call, and rolltap each episode as one chain. Gives the mean prompt."""
    lengths = []
    if name == "rolltap":
        for trace in TraceReader(server.store):
            [chain] = chains(trace)
            lengths += [call.prompt_length for call in chain if len(call.sampled_ids) == SAMPLED]
    elif name == "rllm":
        with closing(sqlite3.connect(server.store / "traces.db")) as store:
            lengths = [n for (n,) in store.execute("select json_array_length(data, '$.prompt_token_ids') from traces")]
    else:
        return 0.0
    if len(lengths) != calls:
        raise SystemExit(f"{name} stored {len(lengths)} of {calls} calls")
    return fmean(lengths)


def cost(engine: Server, model: str) -> Figures:
    """CPU counts from the end of a warm-up to the end of shutdown, less the CPU of an idle shutdown."""
    print(rllm_version(), flush=True)
    if "litellm" not in PROGRAMS:
        print(f"LiteLLM is left out, since it is not in {PEERS}", flush=True)
    added = [f"added ms, {at}" for at in ("p50", "p99", f"p50 of {CLIENTS}", f"p99 of {CLIENTS}")]
    table("reply", "program", "calls", "kB", "prompt ids", "CPU ms", *added)
    idle_exit = {}
    for name in PROGRAMS[:4]:
        with started(name, model, engine.root) as server:
            uvloop.run(Load(server.url, False).run(1, turns=2))
            before = server.cpu_seconds()
            server.stop()
            idle_exit[name] = server.cpu_seconds() - before
    for mode, (stream, gap) in MODES.items():
        uvloop.run(pace(engine, seconds=gap))
        counts, cpu = [CLIENTS] if gap else [1, CLIENTS], {}
        direct = [uvloop.run(sustained(engine.url, stream, clients, 3)) for clients in counts]
        for name in COMPARED[mode]:
            with started(name, model, engine.root) as server:
                warm = uvloop.run(Load(server.url, stream).run(CLIENTS, turns=1))
                alone = [] if gap else [uvloop.run(sustained(server.url, stream, 1, 5))]
                before = server.cpu_seconds()
                load = uvloop.run(sustained(server.url, stream, CLIENTS, SECONDS))
                server.stop()
                calls = len(load.seconds)
                cpu[name] = 1000 * (server.cpu_seconds() - before - idle_exit[name.removesuffix("_ids")]) / calls
                ids = recorded(name, server, sum(len(part.seconds) for part in (warm, *alone, load)))
            waits = [
                1000 * (quantiles(ours.seconds, n=100)[at] - quantiles(floor.seconds, n=100)[at])
                for ours, floor in zip([*alone, load], direct, strict=True)
                for at in (49, 98)
            ]
            size = round(load.sent / calls / 1000)
            row(mode, name, calls, size, round(ids) or "", cpu[name], *[""] * (4 - len(waits)), *waits)
            yield f"{mode}_cpu_ms_{name}", cpu[name]
        for peer in COMPARED[mode][2:]:
            yield f"{mode}_cpu_vs_{peer}", cpu[peer] / cpu["rolltap"]
    uvloop.run(pace(engine))


def workers(engine: Server, model: str, seconds: float = 10) -> Figures:
    """One worker against two, on whole replies. The clients' connections are shared among their episodes.

    Calls a second can grow only while there are idle cores. With a core for each process, the busiest worker's CPU
    time sets the limit, so the last column is how many calls a second that allows.
    """
    used = [f"cores: {name}" for name in ("workers", "clients", "engine", f"all, of {os.cpu_count()}")]
    table("workers", "calls a second", *used, "CPU ms a call, by worker", "limit, with a core each")
    rate, limit = {}, {}
    for count in (1, 2):
        with started("rolltap", model, engine.root, ["--workers", str(count)]) as server:
            warm = uvloop.run(Load(server.url, False).run(CLIENTS, turns=2))
            processes = [server.process, *server.process.children(), psutil.Process(), engine.process]
            before, began = [sum(process.cpu_times()[:2]) for process in processes], time.monotonic()
            load = uvloop.run(sustained(server.url, False, 4 * CLIENTS, seconds))
            wall = time.monotonic() - began
            cpu = [sum(process.cpu_times()[:2]) - start for process, start in zip(processes, before, strict=True)]
            server.stop()
            calls = len(load.seconds)
            recorded("rolltap", server, len(warm.seconds) + calls)
        *of_workers, of_clients, of_engine = cpu
        rate[count], limit[count] = calls / wall, calls / max(of_workers)
        cores = [spent / wall for spent in (sum(of_workers), of_clients, of_engine, sum(cpu))]
        each = " + ".join(f"{1000 * spent / calls:.2f}" for spent in of_workers)
        row(count, round(rate[count]), *cores, each, round(limit[count]))
    yield "two_workers_over_one", rate[2] / rate[1]
    yield "two_workers_over_one_with_a_core_each", limit[2] / limit[1]


def disk(engine: Server, model: str) -> Figures:
    table("program", "turns of one episode", "kB on disk")
    size = {}
    for name, turns in [("rolltap", 10), ("rolltap", 100), ("rolltap", 1000), ("rllm", 10), ("rllm", 100)]:
        with started(name, model, engine.root) as server:
            uvloop.run(Load(server.url, False).run(1, turns=turns))
            server.stop()
            recorded(name, server, turns)
            size[name, turns] = server.stored_bytes()
        row(name, turns, round(size[name, turns] / 1000))
    yield "disk_vs_rllm", size["rllm", 100] / size["rolltap", 100]
    yield "disk_100_turns_over_10", size["rolltap", 100] / size["rolltap", 10]
    yield "disk_1000_turns_over_100", size["rolltap", 1000] / size["rolltap", 100]


def streams(engine: Server, model: str, count: int = 1000) -> Figures:
    """The engine holds each first reply after one token, until all are in flight."""
    uvloop.run(pace(engine, seconds=0.02, gather=count))
    with started("rolltap", model, engine.root) as server:
        load = uvloop.run(Load(server.url, True).run(count, turns=3))
        yield "streams_megabytes", server.megabytes()
        server.stop()
        recorded("rolltap", server, 3 * count)
    yield "streams_with_no_error", len(load.seconds) / 3
    uvloop.run(pace(engine))


def memory(engine: Server, model: str, calls: int = 100_000) -> Figures:
    async def watched(server: Server, load: Load, episodes: int) -> list[float]:
        running, sizes = asyncio.create_task(load.run(CLIENTS, episodes)), []
        while not running.done():
            sizes.append(server.megabytes())
            await asyncio.wait([running], timeout=0.05)
        await running
        return sizes

    table("calls", "median MB", "peak MB")
    done, peak, episodes = 0, 0.0, -(-calls // (10 * CLIENTS * TURNS))
    with started("rolltap", model, engine.root) as server:
        for tenth in range(10):
            sizes = uvloop.run(watched(server, load := Load(server.url, stream=tenth % 2 == 1), episodes))
            done, peak = done + len(load.seconds), max(peak, *sizes)
            row(done, round(median(sizes)), round(max(sizes)))
        server.stop()
        recorded("rolltap", server, done)
    yield "peak_megabytes", peak


def ready(engine: Server, model: str) -> Figures:
    seconds = []
    for _ in range(5):
        with started("rolltap", model, engine.root) as server:
            seconds.append(server.ready_seconds)
    yield "ready_seconds_slowest_of_5", max(seconds)


def main() -> None:
    parts = {part.__name__: part for part in (cost, workers, disk, streams, memory, ready)}
    model, *asked = sys.argv[1:]
    if unknown := set(asked) - set(parts):
        raise SystemExit(f"{unknown.pop()} is not one of {', '.join(parts)}")
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    with started("engine", model) as engine:
        figures = {name: value for part in asked or parts for name, value in parts[part](engine, model)}
    record(figures)


if __name__ == "__main__":
    main()
