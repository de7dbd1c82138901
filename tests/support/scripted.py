"""An engine that says what a test tells it to, and a gateway around it."""

import asyncio
import socket
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path

import aiohttp
import openai
from tokenizers import AddedToken, Tokenizer

from rolltap.gateway.calls import Gateway
from rolltap.gateway.engines.base import Tokens
from rolltap.gateway.episodes.cache import Episodes
from rolltap.gateway.http.auth import Access
from rolltap.gateway.recall.hooks import MemoryHooks
from rolltap.gateway.serve import listening
from rolltap.gateway.tokens.model_files import read_model_files
from rolltap.traces.store.reader import TraceReader
from rolltap.traces.types import ADJUSTMENTS
from rolltap.verifiers.honesty import graded

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_QWEN = (["<|im_end|>"], ["<tool_call>", "</tool_call>", "<think>", "</think>", "<tool_response>", "</tool_response>"])
_LLAMA = (["<|eot_id|>", "<|start_header_id|>", "<|end_header_id|>", "<|python_tag|>", "<|eom_id|>"], [])


def files_with_template(name):
    """A family's published template, as TRL ships it, on SmolLM2's vocabulary plus the family's control tokens."""
    files = read_model_files(MODEL)
    if name == "smollm2":
        return files
    special, markup = _LLAMA if name.startswith("llama") else _QWEN
    tokenizer = Tokenizer.from_str(files.tokenizer)
    tokenizer.add_special_tokens(special)
    tokenizer.add_tokens([AddedToken(token, normalized=False) for token in markup])
    template = (Path(find_spec("trl").origin).parent / "chat_templates" / f"{name}.jinja").read_text()
    named = {"bos_token": "<|endoftext|>", "eos_token": special[0]}
    return replace(files, tokenizer=tokenizer.to_str(), template=template, named_tokens=named, eos_ids=frozenset())


class ScriptedEngine:
    """Each entry of `script` is one reply: text, or a list of ids, exceptions to raise and events to wait for."""

    context_window = 4096
    follows_schemas = False
    adjustments = ADJUSTMENTS

    def __init__(self, tokenizer, default="ok"):
        self.tokenizer = tokenizer
        self.default = default
        self.script = []
        self.seen = []  # (generation, ids given)
        self.running = 0

    async def generate(self, generation):
        reply = self.script.pop(0) if self.script else self.default
        if isinstance(reply, str):
            reply = [*self.tokenizer.encode(reply, add_special_tokens=False).ids, min(generation.stop_ids)]
        self.seen.append((generation, given := []))
        self.running += 1
        try:
            for item in reply:
                await asyncio.sleep(0)
                if isinstance(item, Exception):
                    raise item
                if isinstance(item, asyncio.Event):
                    await item.wait()
                elif isinstance(item, Tokens):
                    yield item
                else:
                    given.append(item)
                    yield Tokens(
                        [item], [-len(given) / 8], 0, "length" if len(given) == generation.max_tokens else None
                    )
        finally:
            self.running -= 1

    async def healthy(self):
        return True

    async def close(self):
        pass


async def open_engine(engine, model, files):
    """For `--engine-kind scripted.py:open_engine`."""
    return ScriptedEngine(Tokenizer.from_str(files.tokenizer), default="A reply of several tokens, to stream.")


@dataclass
class Rig:
    url: str
    gateway: Gateway
    folder: Path
    http: aiohttp.ClientSession
    sdk: openai.AsyncOpenAI

    @property
    def engine(self):
        return self.gateway.engine

    def client(self, episode="e1", key="none"):
        return self.sdk.with_options(
            base_url=f"{self.url}/e/{episode}/v1" if episode else f"{self.url}/v1", api_key=key
        )

    async def ask(self, messages, episode="e1", stream=False, **options):
        """The first choice, rebuilt by the SDK's own accumulator if it was streamed."""
        completions = self.client(episode).chat.completions
        if not stream:
            return (await completions.create(model="any", messages=messages, **options)).choices[0]
        state = openai.lib.streaming.chat.ChatCompletionStreamState()
        async for chunk in await completions.create(model="any", messages=messages, stream=True, **options):
            state.handle_chunk(chunk)
        return state.current_completion_snapshot.choices[0]

    async def post(self, path, body=None, key=None):
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        async with self.http.post(self.url + path, json=body, headers=headers) as response:
            return response.status, await response.json()

    def trace(self, episode="e1"):
        return TraceReader(self.folder).read([episode])[0]

    def has_recorded_a_call(self, episode="e1"):
        return any(trace.calls for trace in TraceReader(self.folder).read([episode]))

    def ids(self, text):
        return self.gateway.codec.tokenizer.encode(text, add_special_tokens=False).ids

    def prompt_text(self, index=-1):
        return self.gateway.codec.tokenizer.decode(self.engine.seen[index][0].prompt_ids, skip_special_tokens=False)


@asynccontextmanager
async def running(codec, folder, engine=None, admin_key=None, max_calls=4096, memory_file=None, **episode_options):
    episodes = Episodes(folder, **episode_options)
    gateway = Gateway(MODEL, codec, engine or ScriptedEngine(codec.tokenizer), episodes)
    gateway.memory = memory_file and MemoryHooks(memory_file, codec, gateway.source.context_window)
    try:
        async with (
            listening(gateway, socket.create_server(("127.0.0.1", 0)), Access(admin_key), max_calls, graded) as url,
            aiohttp.ClientSession() as http,
            openai.AsyncOpenAI(base_url=url, api_key="none", max_retries=0) as sdk,
        ):
            yield Rig(url, gateway, folder, http, sdk)
    finally:
        await episodes.close()
        if gateway.memory:
            gateway.memory.close()


async def until(condition):
    async with asyncio.timeout(30):
        while not condition():
            await asyncio.sleep(0.01)


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


def tool(name, **types):
    parameters = {"type": "object", "properties": {key: {"type": kind} for key, kind in types.items()}}
    return {"type": "function", "function": {"name": name, "description": f"Does {name}.", "parameters": parameters}}
