import asyncio
import json
import random
from itertools import count

import aiohttp

import scripted
from processes import serving
from rolltap.traces.reader import TraceReader
from scripted import MODEL, assistant, until, user

CLIENTS = 16
KILLS = 5


async def converse(http, url, name, whole):
    """Notes each reply that arrives whole, until the gateway dies."""
    for number in count():
        episode, messages = f"{name}-{number}", []
        for turn in range(4):
            messages.append(user(f"{episode}, turn {turn}"))
            body = {"messages": messages, "stream": turn % 2 == 0}
            try:
                async with http.post(f"{url}/e/{episode}/v1/chat/completions", json=body) as response:
                    assert response.status == 200
                    if body["stream"]:
                        text = ""
                        async for line in response.content:
                            if line.startswith(b"data: {"):
                                choice = json.loads(line[6:])["choices"][0]
                                text += choice["delta"].get("content", "")
                                if choice["finish_reason"]:
                                    whole[episode, turn] = text
                    else:
                        text = whole[episode, turn] = (await response.json())["choices"][0]["message"]["content"]
            except aiohttp.ClientError:
                return
            messages.append(assistant(text))


def stored(folder):
    calls = [(t.episode.episode_id, turn, call) for t in TraceReader(folder) for turn, call in enumerate(t.calls)]
    return {(episode, turn): call.reply.content for episode, turn, call in calls if call.status == "delivered"}


async def test_after_kill_9_under_load_every_whole_reply_is_in_the_traces(tmp_path, cli):
    whole, rng = {}, random.Random(0)
    options = ("--model", MODEL, "--engine-kind", f"{scripted.__file__}:open_engine", "--traces", "traces")
    for life in range(KILLS):
        with serving(*options, cwd=tmp_path) as (process, url):
            async with aiohttp.ClientSession() as http, asyncio.TaskGroup() as clients:
                for client in range(CLIENTS):
                    clients.create_task(converse(http, url, f"{life}-{client}", whole))
                target = len(whole) + rng.randrange(200, 600)
                await until(lambda target=target: len(whole) >= target)
                process.kill()
        assert whole.items() <= stored(tmp_path / "traces").items()
    assert "0 problems" in cli("traces", "check", "traces").stdout

    with serving(*options, cwd=tmp_path):
        pass
    assert not list((tmp_path / "traces" / "journal").iterdir())
    assert whole.items() <= stored(tmp_path / "traces").items()
    print(f"{len(whole)} whole replies over {KILLS} kills, none lost")
