"""Sampling SmolLM2-135M on a CPU: the embedded engine beside the machine's limits, and beside other servers.

python benchmarks/training/engines.py [--peer NAME=COMMAND ...]

Each server gets the same 500-token prompts at /v1/completions, and samples 128 tokens for each, at temperature 1 with
no cut. The prompts are cached first, so the time is that of sampling. rolltap also computes log-probabilities and
records every call; the peers do neither. In a COMMAND, {port} and {model} stand for the port and the model's folder.
"""

import argparse
import asyncio
import os
import shlex
import socket
import statistics
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import aiohttp
import tokenizers
from huggingface_hub import snapshot_download

from figures import record, row, table
from limits import Limits, Work, measure_limits
from shapes import SMOLLM2_135M

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT_TOKENS = 500
REPLY_TOKENS = 128
REPEATS = 3  # of which the median counts
ROLLTAP = f"{sys.executable} -m rolltap serve --model {{model}} --port {{port}} --device cpu"


class Load(NamedTuple):
    name: str
    clients: int
    prompts: int

    def limit(self, limits: Limits) -> tuple[float, float]:
        """Return the tokens a second that memory allows, and that arithmetic allows."""
        work = Work.of(SMOLLM2_135M)
        cached_tokens = self.prompts * PROMPT_TOKENS + self.clients * REPLY_TOKENS / 2
        return (
            limits.bytes_a_second / work.step_bytes(cached_tokens) * self.clients,
            limits.flops / work.token_flops(PROMPT_TOKENS + REPLY_TOKENS / 2),
        )


LOADS = (Load("1 client", 1, 1), Load("16, one prompt", 16, 1), Load("16, own prompts", 16, 16))


def prompts_of(model: str, count: int) -> list[list[int]]:
    """Cut passages from Python's own library. A reply to code seldom ends early."""
    source = Path(sysconfig.get_path("stdlib"), "argparse.py").read_text()
    ids = tokenizers.Tokenizer.from_file(f"{model}/tokenizer.json").encode(source).ids
    return [ids[at * PROMPT_TOKENS : (at + 1) * PROMPT_TOKENS] for at in range(2, count + 2)]


@asynccontextmanager
async def served(command: str, model: str) -> AsyncIterator[aiohttp.ClientSession]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    words = [word.format(port=port, model=model) for word in shlex.split(command)]
    kept = {name: os.environ[name] for name in ("PATH", "PYTHONPATH") if name in os.environ}
    with (
        tempfile.TemporaryDirectory() as home,
        Path(home, "log").open("w") as log,
        subprocess.Popen(words, env=kept | {"HOME": home}, cwd=home, stdout=log, stderr=log) as process,
    ):
        try:
            async with aiohttp.ClientSession(f"http://127.0.0.1:{port}", raise_for_status=True) as http:
                while not await is_healthy(http):
                    if process.poll() is not None:
                        raise SystemExit(f"{command} ended:\n{Path(log.name).read_text()[-2000:]}")
                    await asyncio.sleep(0.2)
                yield http
        finally:
            process.terminate()


async def is_healthy(http: aiohttp.ClientSession) -> bool:
    with suppress(aiohttp.ClientError):
        async with http.get("/health"):
            return True
    return False


async def tokens_a_second(http: aiohttp.ClientSession, model: str, prompts: list[list[int]], tokens: int) -> float:
    async def complete(prompt: list[int]) -> int:
        body = {"model": model, "prompt": prompt, "max_tokens": tokens, "temperature": 1, "top_p": 1, "min_p": 0}
        async with http.post("/v1/completions", json=body | {"top_k": 0}) as response:
            return int((await response.json())["usage"]["completion_tokens"])

    started = time.perf_counter()
    sampled = await asyncio.gather(*map(complete, prompts))
    return sum(sampled) / (time.perf_counter() - started)


async def rates_of(command: str, model: str) -> list[float]:
    rates = []
    async with served(command, model) as http:
        for load in LOADS:
            prompts = prompts_of(model, load.prompts) * (load.clients // load.prompts)
            await tokens_a_second(http, model, prompts, tokens=1)
            repeats = [await tokens_a_second(http, model, prompts, REPLY_TOKENS) for _ in range(REPEATS)]
            rates.append(statistics.median(repeats))
    return rates


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer", action="append", default=[], metavar="NAME=COMMAND")
    peers = dict(peer.split("=", 1) for peer in parser.parse_args().peer)
    model = snapshot_download(MODEL, allow_patterns=["*.json", "*.jinja", "*.safetensors"], ignore_patterns=["*/*"])
    limits = measure_limits()
    by_memory, by_arithmetic = zip(*(load.limit(limits) for load in LOADS), strict=True)
    print(f"this machine: {limits}")
    table("tokens a second", *(load.name for load in LOADS))
    row("memory limit", *by_memory)
    row("arithmetic limit", *by_arithmetic)
    ours = asyncio.run(rates_of(ROLLTAP, model))
    row("rolltap", *ours)
    figures = {
        "sampling_of_memory_limit": ours[0] / by_memory[0],
        "sampling_of_arithmetic_limit": ours[1] / by_arithmetic[1],
        "sampling_of_arithmetic_limit_own_prompts": ours[2] / by_arithmetic[2],
    }
    for name, command in peers.items():
        theirs = asyncio.run(rates_of(command, model))
        row(name, *theirs)
        figures[f"sampling_vs_{name}"] = min(own / other for own, other in zip(ours, theirs, strict=True))
    record(figures)


if __name__ == "__main__":
    main()
