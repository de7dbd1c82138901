"""A call's cost follows its new tokens. These tests count work, and leave time to the benchmarks."""

import asyncio
import random
import threading
from datetime import timedelta
from time import monotonic

import pytest
from msgspec.structs import replace

from rolltap.gateway.tokens.formats.family import shipped
from rolltap.gateway.tokens.parser import Markup, ReplyParser
from rolltap.gateway.types import reply_of
from rolltap.traces.samples import by_id, token_ids
from rolltap.traces.store.reader import TraceReader
from rolltap.traces.types import Tool, now
from scripted import assistant, running, until, user


def digits(seed, tokens):
    """SmolLM2 has a token for each digit."""
    return "".join(random.Random(seed).choices("0123456789", k=tokens))


@pytest.fixture
def loads(monkeypatch):
    """The episodes that have been read from disk."""
    loaded, read = [], TraceReader.read

    def counted(*args, **options):
        traces = read(*args, **options)
        loaded.extend(trace.episode.episode_id for trace in traces)
        return traces

    monkeypatch.setattr(TraceReader, "read", counted)
    return loaded


async def say(rig, episode, messages):
    status, body = await rig.post(f"/e/{episode}/v1/chat/completions", {"messages": messages})
    assert status == 200, body


async def truncating(rig, turns, tokens_per_turn, system=()):
    kept = []
    for turn in range(turns):
        kept = [*kept[-38:], user(digits(turn, tokens_per_turn))]
        await say(rig, "e1", [*system, *kept])
        kept.append(assistant("ok"))


async def test_an_agent_that_keeps_its_last_turns_is_never_loaded_again_and_holds_each_turn_once(rig, loads):
    rig.engine.context_window = 40_000
    await truncating(rig, turns=90, tokens_per_turn=1650)
    assert loads == []
    async with rig.gateway.episodes.use("e1") as episode:
        assert episode.history.size < 2_500_000  # bytes. Its prompts have 2.7 million tokens


@pytest.mark.parametrize("system", [[], [{"role": "system", "content": digits("system", 700)}]])
async def test_what_memory_holds_of_a_truncating_agent_is_what_the_engine_got(rig, system):
    await truncating(rig, turns=30, tokens_per_turn=100, system=system)
    trace = rig.trace()
    async with rig.gateway.episodes.use("e1") as episode:
        for call, (generation, given) in zip(trace.calls, rig.engine.seen, strict=True):
            assert token_ids(call, by_id(trace)) == [*generation.prompt_ids, *given]
            held = episode.history.calls[call.call_id]
            assert episode.history.ids.of(held.call_id).tolist() == [*generation.prompt_ids, *given]
            assert episode.history.ids.restored(held).prompt_ids == call.prompt_ids


async def test_256_agents_with_long_prompts_stay_in_memory(rig, loads, monkeypatch):
    clock = [0.0]
    monkeypatch.setattr("rolltap.gateway.episodes.residents.monotonic", lambda: clock[0] + monotonic())
    monkeypatch.setattr("rolltap.gateway.episodes.residents.IDLE_SHARE", 0)
    rig.engine.context_window = 40_000
    first = [user(digits(0, 12_000))]
    for agent in range(256):
        await say(rig, agent, first)
    clock[0] += 60
    for agent in range(8):
        await say(rig, agent, [*first, assistant("ok"), user("go on")])
    assert loads == []


async def test_idle_and_ended_episodes_leave_memory_and_slow_agents_stay(codec_for, tmp_path, monkeypatch, loads):
    clock = [0.0]
    monkeypatch.setattr("rolltap.gateway.episodes.residents.monotonic", lambda: clock[0])
    long = [user(digits(0, 3000))]
    async with running(codec_for("smollm2"), tmp_path, max_bytes=200_000) as rig:
        draft, began = rig.gateway.draft, now()
        rig.gateway.draft = lambda *args: replace(draft(*args), started_at=began + timedelta(seconds=clock[0]))
        for name in ("slow", "abandoned", "ended"):
            await say(rig, name, long)
        await rig.post("/episodes/ended/end")
        for _ in range(4):
            for _ in range(6):
                clock[0] += 10
                await say(rig, "busy", [user("hi")])
            await say(rig, "slow", long)
        assert loads == ["slow"]  # once, which showed how long it pauses
        assert len(rig.gateway.episodes) == 2


async def test_other_calls_go_on_while_a_long_text_is_encoded(rig, monkeypatch):
    codec, began, released = rig.gateway.codec, threading.Event(), threading.Event()
    encode, loop_thread = codec._ids, threading.current_thread()

    def held(text):
        if len(text) > 1000:
            assert threading.current_thread() is not loop_thread
            began.set()
            released.wait(30)
        return encode(text)

    monkeypatch.setattr(codec, "_ids", held)
    await say(rig, "long", [user("hi")])
    long = asyncio.create_task(say(rig, "long", [user("hi"), assistant("ok"), user(" " * 200_000)]))
    await until(lambda: began.is_set() or long.done())
    await say(rig, "short", [user("hi")])
    assert not long.done()
    released.set()
    await long


@pytest.mark.parametrize(
    ("family", "start", "filler", "end"),
    [
        ("hermes", "", " ", "done"),
        ("hermes", "Well", "\n", "done"),
        ("hermes", "<think>Well", " ", "</think>done"),
        ("hermes", '<tool_call>{"name": "f", "arguments": {"a": "', "word ", '"}}</tool_call>'),
        ("hermes", '<think><tool_call>{"name": "f", "arguments": {"a": "', "word ", '"}}</tool_call></think>ok'),
        ("llama3", '{"name": "f", "parameters": {"a": "', "word ", '"}}'),
    ],
)
def test_the_parser_does_not_read_what_it_holds_back_again_for_each_token(family, start, filler, end):
    class Counting(ReplyParser):
        reads = 0

        def __getattribute__(self, name):
            Counting.reads += name == "_buffer" and len(super().__getattribute__(name)) > 100
            return super().__getattribute__(name)

    def parsed(parser, pieces):
        parts = [part for piece in pieces for part in parser.feed(piece)]
        reply = reply_of([*parts, *parser.finish()])
        return reply.content, reply.reasoning, [call.arguments for call in reply.tool_calls]

    pieces = [start, *[filler] * 1000, *end]
    settings = Markup(shipped(family), reasons=True, with_calls=True), [Tool("f", "", "{}")]
    assert parsed(Counting(*settings), pieces) == parsed(ReplyParser(*settings), ["".join(pieces)])
    assert Counting.reads < 100
