"""Is anything acknowledged lost or doubled when a gateway is killed, its disk fills, or its engine dies?

    .venv/bin/python benchmarks/durability.py [--kills 100] [--seed 0] [--json FILE]

Clients hold conversations through real gateway processes, and repeat a call until its reply arrives whole. Afterwards
the traces must hold just those replies, each episode as one chain of the very ids that the engine saw. Exits with 1
if they do not.
"""

import argparse
import asyncio
import errno
import json
import os
import random
import re
import resource
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

import aiohttp
import durability_processes
import pyarrow.parquet as pq
from durability_processes import MODEL, fingerprint

from rolltap.traces.samples import chains, token_ids
from rolltap.traces.store.check import check
from rolltap.traces.store.reader import TraceReader

CLIENTS = 16
TURNS = 8
PATIENCE = 120  # seconds, for anything that must happen
FAULTS = ("lost", "doubled", "split episodes", "wrong prompts", "problems", "leftover files")

Figures = Counter[str]


class Process:
    def __init__(self, *arguments: object) -> None:
        command = [sys.executable, durability_processes.__file__, *map(str, arguments)]
        self.popen = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)

    async def ready(self) -> str:
        """Its URL. What it prints after that is dropped."""
        output, said = self.popen.stdout, ""
        assert output
        while line := await asyncio.to_thread(output.readline):
            if url := re.search(r"http://[\d.:]+(?=/v1,|$)", line):
                threading.Thread(target=output.read, daemon=True).start()
                return url[0]
            said += line
        raise RuntimeError(f"{self.popen.args!r} did not start: {said}")

    async def stop(self, kill: bool = False) -> None:
        self.popen.kill() if kill else self.popen.terminate()
        await asyncio.to_thread(self.popen.wait)


@dataclass
class Client:
    name: str
    whole: dict[str, list[str]] = field(default_factory=dict)  # by episode, the replies that arrived whole
    turns: int = 0
    refusals: list[str] = field(default_factory=list)
    in_doubt: bool = False  # its last call gave no whole reply

    async def turn(self, http: aiohttp.ClientSession, url: str) -> None:
        episode = f"{self.name}-{self.turns // TURNS}"
        replies = self.whole.setdefault(episode, [])
        messages = [{"role": "user", "content": f"This is {episode}."}]
        for reply in replies:
            messages += [{"role": "assistant", "content": reply}, {"role": "user", "content": "Go on."}]
        body, self.in_doubt = {"messages": messages, "stream": self.turns % 2 == 0}, True
        with suppress(aiohttp.ClientError):
            async with http.post(f"{url}/e/{episode}/v1/chat/completions", json=body) as response:
                text = ""
                async for line in response.content:
                    if not (line := line.removeprefix(b"data: ")).startswith(b"{"):
                        continue
                    if "error" in (event := json.loads(line)):
                        self.refusals.append(event["error"]["message"])
                    for choice in event.get("choices", ()):
                        text += choice.get("delta", choice.get("message")).get("content") or ""
                        if choice["finish_reason"]:
                            replies.append(text)
                            self.turns, self.in_doubt = self.turns + 1, False


class Trial:
    def __init__(self, folder: Path, http: aiohttp.ClientSession, seed: int) -> None:
        self.folder = folder
        self.http = http
        self.rng = random.Random(seed)
        self.clients = [Client(f"c{number}") for number in range(CLIENTS)]
        self.figures: Figures = Counter()
        self.processes: list[Process] = []
        self.engine_url = ""

    async def engine(self) -> Process:
        """A later one takes the first one's port."""
        self.processes.append(engine := Process("engine", self.engine_url.rpartition(":")[2] or 0))
        self.engine_url = await engine.ready()
        return engine

    def gateway(self) -> Process:
        options = "--model", MODEL, "--engine", self.engine_url, "--port", 0, "--traces", self.folder
        self.processes.append(gateway := Process("serve", *options))
        return gateway

    async def talk(self, urls: Sequence[str], until: Callable[[Client], bool]) -> None:
        """Each call goes to any of the gateways."""

        async def converse(client: Client) -> None:
            while not until(client):
                await client.turn(self.http, self.rng.choice(urls))
                if client.in_doubt:
                    await asyncio.sleep(0.02)

        async with asyncio.timeout(PATIENCE):
            await asyncio.gather(*map(converse, self.clients))

    async def take_turns(self, urls: Sequence[str], turns: int) -> None:
        goals = {client.name: client.turns + turns for client in self.clients}
        await self.talk(urls, lambda client: client.turns >= goals[client.name])

    async def talk_until_killed(self, gateway: Process, url: str) -> None:
        """A random time after a random number of replies, so that a slow machine gets as far as a fast one."""
        goal = sum(client.turns for client in self.clients) + self.rng.randrange(400)
        delay = self.rng.uniform(0, 0.05)
        talking = asyncio.create_task(self.talk([url], lambda _: gateway.popen.returncode is not None))
        while sum(client.turns for client in self.clients) < goal and not talking.done():
            await asyncio.sleep(0.002)
        await asyncio.sleep(delay)
        await gateway.stop(kill=True)
        await talking

    async def until_refused(self, url: str, words: str) -> None:
        for client in self.clients:
            client.refusals.clear()
        await self.talk([url], lambda client: any(words in refusal for refusal in client.refusals))
        self.figures["calls refused"] += sum(len(client.refusals) for client in self.clients)

    def count_missing(self) -> None:
        """In the folder just as a kill left it, before any recovery."""
        recent = {key: client.whole[key] for client in self.clients for key in list(client.whole)[-3:]}
        traces = TraceReader(self.folder).read(recent)
        stored = {call.reply.content for trace in traces for call in trace.calls if call.status == "delivered"}
        self.figures["lost"] += sum(reply not in stored for replies in recent.values() for reply in replies)

    def audit(self) -> Figures:
        """Once every gateway has stopped."""
        whole = {key: replies for client in self.clients for key, replies in client.whole.items()}
        figures, reader = self.figures, TraceReader(self.folder)
        delivered: Counter[tuple[str, str]] = Counter()
        for trace in reader:
            calls = {call.call_id: call for call in trace.calls}
            figures["episodes"] += 1
            figures["split episodes"] += len(chains(trace)) != 1
            for call in trace.calls:
                if call.status == "delivered":
                    delivered[call.episode_id, call.reply.content] += 1
                    prompt = token_ids(call, calls)[: call.prompt_length]
                    figures["wrong prompts"] += call.logprobs[0] != fingerprint(prompt)
                else:
                    midway = call.sampled_ids and not call.finish_reason
                    figures[f"calls {call.status}{' in mid-reply' if midway else ''}"] += 1
        acknowledged = Counter((key, reply) for key, replies in whole.items() for reply in replies)
        figures["acknowledged"] = acknowledged.total()
        figures["lost"] += (acknowledged - delivered).total()
        figures["doubled"] += (delivered - acknowledged).total()
        for table, key in (("calls", "call_id"), ("episodes", "episode_id")):  # as a plain reader sees them
            rows = pq.read_table(self.folder / table, columns=[key, "status"]).to_pylist()
            figures["doubled"] += len(rows) - len({(row[key], row["status"]) for row in rows})
        figures["problems"] = len(check(reader).problems)
        figures["leftover files"] = len(os.listdir(self.folder / "journal"))
        figures["Parquet files"] = len(list(self.folder.glob("*/*.parquet")))
        return figures


@asynccontextmanager
async def trial_in(folder: Path, seed: int = 0) -> AsyncIterator[Trial]:
    async with aiohttp.ClientSession() as http:
        trial = Trial(folder, http, seed)
        try:
            yield trial
        finally:
            for process in trial.processes:
                await process.stop(kill=True)


async def kills(folder: Path, count: int, seed: int = 0) -> Figures:
    """Every tenth falls during start-up. After every third, the journal's tail is torn as by a power cut."""
    async with trial_in(folder, seed) as trial:
        await trial.engine()
        startup = 0.0
        for number in range(1, count + 1):
            started, gateway = time.time(), trial.gateway()
            if number % 10 == 0:
                await asyncio.sleep(startup * trial.rng.uniform(0.7, 1))  # recovery comes late in it
                await gateway.stop(kill=True)
            else:
                url, startup = await gateway.ready(), time.time() - started
                await trial.talk_until_killed(gateway, url)
            left = [entry.name for entry in os.scandir(folder / "journal") if entry.stat().st_mtime > started]
            merging = any(".merge" in name for name in left)
            trial.figures["kills"] += 1
            trial.figures["kills in a merge"] += merging
            trial.figures["kills in a roll"] += not merging and any(name.endswith(".partial") for name in left)
            if number % 3 == 0:
                trial.figures["torn tails"] += _tear(folder, trial.rng)
            trial.count_missing()
        gateway = trial.gateway()
        await trial.take_turns([await gateway.ready()], 1)
        await gateway.stop()
        return trial.audit()


def _tear(folder: Path, rng: random.Random) -> bool:
    """Adds the start of a copy of the last commit, which would be doubled if it were read."""
    for path in sorted(folder.glob("journal/*.journal"), reverse=True):
        if (data := path.read_bytes()).count(b"\n") > 1 and data.endswith(b"\n"):
            last = data.split(b"\n")[-2]
            path.write_bytes(data + last[: rng.randint(1, len(last))])
            return True
    return False


async def full_disk(folder: Path, mounted: bool) -> Figures:
    """`folder` is a small file system to fill, or else the gateway's files are limited in size.

    The first time the gateway lives through it. The second time it is killed, and the next starts with no room.
    """
    async with trial_in(folder / "traces") as trial:
        await trial.engine()
        url = await (gateway := trial.gateway()).ready()
        for kill in (False, True):
            await trial.take_turns([url], 5)
            with _filled(folder) if mounted else _limited(gateway):
                await trial.until_refused(url, "cannot record")
                trial.count_missing()
                if kill:
                    await gateway.stop(kill=True)
                    url = await (gateway := trial.gateway()).ready()
        await trial.take_turns([url], 5)
        await gateway.stop()
        return trial.audit()


@contextmanager
def _limited(gateway: Process) -> Iterator[None]:
    _, hard = limits = resource.prlimit(gateway.popen.pid, resource.RLIMIT_FSIZE)
    resource.prlimit(gateway.popen.pid, resource.RLIMIT_FSIZE, (500, hard))  # a commit is cut short, then refused
    yield
    if gateway.popen.poll() is None:
        resource.prlimit(gateway.popen.pid, resource.RLIMIT_FSIZE, limits)


@contextmanager
def _filled(folder: Path) -> Iterator[None]:
    assert folder.is_mount()
    with (folder / "ballast").open("wb", buffering=0) as ballast:
        try:
            while True:
                ballast.write(bytes(1 << 16))
        except OSError as error:
            assert error.errno == errno.ENOSPC
    yield
    (folder / "ballast").unlink()


@contextmanager
def small_disk(folder: Path) -> Iterator[bool]:
    """Mounts a tmpfs on the folder, if this user may."""
    folder.mkdir(exist_ok=True)
    with suppress(FileNotFoundError):
        subprocess.run(["mount", "-t", "tmpfs", "-o", "size=8m", "tmpfs", folder], capture_output=True)
    try:
        yield folder.is_mount()
    finally:
        if folder.is_mount():
            subprocess.run(["umount", folder], check=True)


async def dying_engine(folder: Path, count: int) -> Figures:
    async with trial_in(folder) as trial:
        engine = await trial.engine()
        url = await (gateway := trial.gateway()).ready()
        for _ in range(count):
            await trial.take_turns([url], 3)
            async with trial.http.post(f"{trial.engine_url}/die"):
                await trial.until_refused(url, "")
            await engine.stop()
            trial.figures["engine deaths"] += engine.popen.returncode == -9
            engine = await trial.engine()
        await trial.take_turns([url], 3)
        await gateway.stop()
        return trial.audit()


async def shared_folder(folder: Path, turns: int) -> Figures:
    """Three gateways serve the same episodes, while other processes compact and check the folder without pause."""
    async with trial_in(folder) as trial:
        await trial.engine()
        gateways = [trial.gateway() for _ in range(3)]
        urls = [await gateway.ready() for gateway in gateways]
        talking = asyncio.create_task(trial.take_turns(urls, turns))

        async def repeat(command: str) -> None:
            while not talking.done():
                arguments = [sys.executable, "-m", "rolltap", "traces", command, str(folder)]
                await asyncio.to_thread(subprocess.run, arguments, check=True, stdout=subprocess.DEVNULL)
                trial.figures[f"runs of {command}"] += 1

        await asyncio.gather(talking, repeat("compact"), repeat("check"))
        for gateway in gateways:
            await gateway.stop()
        return trial.audit()


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--json", type=Path, help="also write the figures here")
    options = parser.parse_args()
    results: dict[str, dict[str, int]] = {}

    def report(name: str, figures: Figures) -> None:
        results[name] = dict(figures)
        print(f"{name}\n  " + ", ".join(f"{label} {figures[label]}" for label in ("acknowledged", *FAULTS)))
        others = sorted(figures.keys() - {"acknowledged", *FAULTS})
        print("  " + ", ".join(f"{label} {figures[label]}" for label in others), flush=True)

    with tempfile.TemporaryDirectory() as name:
        root = Path(name)
        report("kill -9", await kills(root / "kills", options.kills, options.seed))
        with small_disk(root / "disk") as mounted:
            report(f"full disk ({'tmpfs' if mounted else 'RLIMIT_FSIZE'})", await full_disk(root / "disk", mounted))
        report("dying engine", await dying_engine(root / "engine", 5))
        report("three gateways", await shared_folder(root / "shared", 200))
    if options.json:
        options.json.parent.mkdir(parents=True, exist_ok=True)
        options.json.write_text(json.dumps(results, indent=2))
    sys.exit(any(figures[fault] for figures in results.values() for fault in FAULTS))


if __name__ == "__main__":
    asyncio.run(main())
