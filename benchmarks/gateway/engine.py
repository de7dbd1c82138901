"""An engine that answers at once, in vLLM's formats: token ids for rolltap, and chat for the others.

python engine.py PORT MODEL_FOLDER. `POST /pace` sets `seconds` between tokens, and `gather`, a number of calls that
must all be in flight before any goes on.
"""

import asyncio
import functools
import itertools
import json
import random
import struct
import sys
from dataclasses import dataclass, field

import msgspec
import uvloop
from aiohttp import web
from tokenizers import Tokenizer

from workload import SAMPLED, TURN_CHARS, corpus

REPLIES = 1024
END_OF_TURN = 2
IDS_PER_MESSAGE = 381  # for chat, where the engine would tokenise: 8,000 for 21 messages

encode = msgspec.json.encode
folder = sys.argv[2]
tokenizer = Tokenizer.from_file(f"{folder}/tokenizer.json")
stock = tokenizer.encode(corpus()[-400 * TURN_CHARS :]).ids


class Body(msgspec.Struct):
    prompt: msgspec.Raw = msgspec.Raw()
    messages: list[msgspec.Raw] = []
    stream: bool = False
    logprobs: bool | int | None = None
    return_token_ids: bool = False


@dataclass
class Pace:
    seconds: float = 0
    gather: int = 0
    arrived: int = 0
    gathered: asyncio.Event = field(default_factory=asyncio.Event)


pace, counter, decode = Pace(), itertools.count(), msgspec.json.Decoder(Body).decode


@functools.cache
def sampled(number: int) -> list[tuple[int, str, float]]:
    ids, rng = [*stock[number * SAMPLED :][: SAMPLED - 1], END_OF_TURN], random.Random(number)
    logprobs = [struct.unpack("f", struct.pack("f", -rng.expovariate(1)))[0] for _ in ids]
    return [(token, tokenizer.decode([token]), logprob) for token, logprob in zip(ids, logprobs, strict=True)]


@functools.cache
def prompt_ids(messages: int) -> bytes:
    return encode(list(itertools.islice(itertools.cycle(stock), messages * IDS_PER_MESSAGE)))


@functools.cache
def pieces(number: int, chat: bool, stream: bool, tokens: bool) -> list[bytes]:
    """A reply's events, with "@count" and "@ids" for what depends on the prompt."""
    reply, found = sampled(number), []
    for end in range(1, SAMPLED + 1) if stream else [SAMPLED]:
        ids, texts, logprobs = zip(*(reply[end - 1 : end] if stream else reply), strict=True)
        choice = {"index": 0, "finish_reason": "stop" if end == SAMPLED else None, "logprobs": None}
        event = {"id": f"cmpl-{number:032}", "created": 1, "model": "m", "choices": [choice]}
        if chat:
            event["object"] = "chat.completion.chunk" if stream else "chat.completion"
            choice["delta" if stream else "message"] = {"content": "".join(texts)} | (
                {} if found else {"role": "assistant"}
            )
            entries = [
                {"token": text, "logprob": logprob, "bytes": list(text.encode()), "top_logprobs": []}
                for text, logprob in zip(texts, logprobs, strict=True)
            ]
            choice["logprobs"] = {"content": entries} if tokens else None
        else:
            event["object"], choice["text"] = "text_completion", "".join(texts)
            top = [{text: logprob} for text, logprob in zip(texts, logprobs, strict=True)]
            choice["logprobs"] = {"token_logprobs": logprobs, "tokens": texts, "top_logprobs": top}
            choice["logprobs"]["text_offset"] = [0] * len(ids)
        if tokens:
            choice["token_ids"] = ids
            (event if chat else choice)["prompt_token_ids"] = None if found else "@ids"
        if not (chat and stream):
            event["usage"] = {"prompt_tokens": "@count", "completion_tokens": end, "total_tokens": 0}
        found.append(b"data: %s\n\n" % encode(event) if stream else encode(event))
    return found


async def complete(request: web.Request) -> web.StreamResponse:
    body = decode(await request.read())
    ids = prompt_ids(len(body.messages)) if body.messages else bytes(body.prompt)
    count = b"%d" % (ids.count(b",") + 1)
    events = pieces(next(counter) % REPLIES, bool(body.messages), body.stream, body.return_token_ids)
    events = [event.replace(b'"@count"', count) for event in events]
    events[0] = events[0].replace(b'"@ids"', ids)
    if not body.stream:
        return web.Response(body=events[0], content_type="application/json")
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
    await response.prepare(request)
    for index, event in enumerate(events):
        await response.write(event)
        if pace.gather and not index:
            pace.arrived += 1
            if pace.arrived == pace.gather:
                pace.gathered.set()
            await pace.gathered.wait()
        if pace.seconds:
            await asyncio.sleep(pace.seconds)
    await response.write_eof(b"data: [DONE]\n\n")
    return response


async def set_pace(request: web.Request) -> web.Response:
    global pace
    pace = Pace(**json.loads(await request.read()))
    return web.Response()


async def models(_: web.Request) -> web.Response:
    return web.json_response({"data": [{"id": folder, "max_model_len": 2_000_000}]})


for form in [(False, False, True), (False, True, True), *itertools.product([True], [False, True], [False, True])]:
    for number in range(REPLIES):
        pieces(number, *form)
app = web.Application(client_max_size=1 << 27)
app.add_routes([web.post(f"/v1/{path}", complete) for path in ("completions", "chat/completions")])
app.add_routes([web.post("/pace", set_pace), web.get("/v1/models", models), web.get("/health", models)])
web.run_app(app, host="127.0.0.1", port=int(sys.argv[1]), backlog=4096, print=None, loop=uvloop.new_event_loop())
