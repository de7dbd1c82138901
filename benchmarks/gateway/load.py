"""Clients that each run episodes, adding one turn with every call, and check every reply."""

import asyncio
import itertools
import time
from dataclasses import dataclass, field

import aiohttp
import msgspec

from workload import KEY, SAMPLED, TASK_CHARS, TURN_CHARS, TURNS, excerpt


class _Said(msgspec.Struct):
    content: str | None = None


class _Choice(msgspec.Struct):
    delta: _Said | None = None
    message: _Said | None = None
    finish_reason: str | None = None


class _Reply(msgspec.Struct):
    choices: list[_Choice]


_decode, _encode = msgspec.json.Decoder(_Reply).decode, msgspec.json.encode
_passages, _episodes = itertools.count(), itertools.count()


@dataclass
class Load:
    """`url` has "{}" where the episode's id goes, if it has a place for one."""

    url: str
    stream: bool
    seconds: list[float] = field(default_factory=list)  # of each call
    sent: int = 0  # bytes

    async def run(self, clients: int, episodes: int = 1, turns: int = TURNS) -> "Load":
        async def client(http: aiohttp.ClientSession) -> None:
            for _ in range(episodes):
                await self._episode(http, turns)

        headers = {"Content-Type": "application/json", "Authorization": f"Bearer {KEY}"}
        async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0), headers=headers) as http:
            await asyncio.gather(*(client(http) for _ in range(clients)))
        return self

    async def _episode(self, http: aiohttp.ClientSession, turns: int) -> None:
        url, messages = self.url.format(f"episode-{next(_episodes)}") + "/chat/completions", []
        for turn in range(turns):
            said = excerpt(next(_passages), TURN_CHARS if turn else TASK_CHARS)
            await self.turn(http, url, messages, said)

    async def turn(self, http: aiohttp.ClientSession, url: str, messages: list[bytes], said: str) -> None:
        """Make one call, and add what was said and the reply to the messages."""
        messages.append(_encode({"role": "user", "content": said}))
        body = b'{"model":"m","stream":%s,"messages":[%s]}' % (_encode(self.stream), b",".join(messages))
        started = time.perf_counter()
        async with http.post(url, data=body) as response:
            data = await response.read()
        self.seconds.append(time.perf_counter() - started)
        self.sent += len(body)
        if response.status != 200:
            raise RuntimeError(f"{url} answered {response.status}: {data[:300]!r}")
        messages.append(_encode({"role": "assistant", "content": self._text(data)}))

    def _text(self, data: bytes) -> str:
        events = [line[6:] for line in data.split(b"\n") if line[:7] == b"data: {"] if self.stream else [data]
        choices = [choice for event in events for choice in _decode(event).choices]
        text = "".join(said.content or "" for choice in choices if (said := choice.delta or choice.message))
        if len(text) < SAMPLED - 1 or "stop" not in [choice.finish_reason for choice in choices]:
            raise RuntimeError(f"a reply is not whole: {data[-300:]!r}")
        return text
