"""`rolltap learn` as a process, and a client that knows only its base URL, its scores route and the key for that."""

import asyncio
import json
import os
import secrets
import shutil
import socket
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import aiohttp
import psutil

from banking import MODEL, Row, is_right, request_body

VALIDATION_ROWS = 100
CONFIG = f"""
model.name = "{MODEL}"
tasks.source = "validation.jsonl"
agent.function = "{Path(__file__).absolute().with_name("banking.py")}:rollout"
rollout = {{tasks_per_step = 8, group_size = 4}}
train = {{algorithm = "cispo", learning_rate = 3e-4, validate_every = 3}}
learn.canary_tasks = 16
"""


@dataclass(frozen=True)
class Reply:
    episode_id: str
    is_right: bool
    seconds: float


class Learner:
    def __init__(self, folder: Path, validation: Sequence[Row], overrides: Sequence[str]) -> None:
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        (folder / "bank.toml").write_text(CONFIG)
        lines = [json.dumps(row | {"split": "validation"}) + "\n" for row in validation]
        (folder / "validation.jsonl").write_text("".join(lines))
        with socket.create_server(("127.0.0.1", 0)) as free:
            self._port = free.getsockname()[1]
        self._folder = folder
        self._overrides = overrides
        self._key = secrets.token_hex(16)
        self.url = f"http://127.0.0.1:{self._port}"
        self.run = folder / "runs" / "bank-learn"

    async def start(self, http: aiohttp.ClientSession) -> None:
        """Start it, and wait until it serves."""
        with (self._folder / "learn.log").open("a") as log:
            self._process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-m", "rolltap", "learn", "bank.toml", f"--port={self._port}", *self._overrides),
                cwd=self._folder,
                env=os.environ | {"ROLLTAP_SCORE_KEY": self._key},
                stdout=log,
                stderr=log,
            )
        while self._process.returncode is None:
            with suppress(aiohttp.ClientError):
                async with http.get(f"{self.url}/health", raise_for_status=True):
                    return
            await asyncio.sleep(0.2)
        raise SystemExit(f"rolltap learn ended: see {log.name}")

    async def stop(self) -> None:
        if self._process.returncode is None:
            self._process.terminate()
            await self._process.wait()

    async def kill(self, with_gateways: bool) -> None:
        """Kill the learner. Unless they are killed too, its gateways then finish their calls and leave."""
        gateways = psutil.Process(self._process.pid).children(recursive=True)
        self._process.kill()
        for gateway in gateways if with_gateways else ():
            with suppress(psutil.NoSuchProcess):
                gateway.kill()
        await self._process.wait()
        while any(map(_is_alive, gateways)):
            await asyncio.sleep(0.1)

    async def ask(self, http: aiohttp.ClientSession, row: Row) -> Reply:
        body = request_body([{"role": "user", "content": row["instruction"]}], row["intents"])
        started = time.perf_counter()
        async with http.post(f"{self.url}/v1/chat/completions", json=body, raise_for_status=True) as response:
            reply = (await response.json())["choices"][0]["message"]["content"]
        return Reply(response.headers["X-Episode-Id"], is_right(reply, row), time.perf_counter() - started)

    async def score(self, http: aiohttp.ClientSession, episode_id: str, value: float) -> None:
        headers = {"Authorization": f"Bearer {self._key}"}
        url = f"{self.url}/episodes/{episode_id}/scores"
        async with http.post(url, json={"value": value}, headers=headers, raise_for_status=True):
            pass


def _is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False
