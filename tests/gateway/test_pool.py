"""Several servers behind one gateway."""

import asyncio
from contextlib import aclosing, asynccontextmanager
from pathlib import Path

import pytest
from msgspec.structs import replace

from rolltap.gateway.engines.base import EngineError, Generation, Tokens
from rolltap.gateway.engines.remote.pool import Pool
from rolltap.gateway.types import RequestError
from rolltap.traces.samples import samples
from scripted import assistant, until, user
from stand_ins import behind

ADAPTER = Path("adapter")


class Counter:
    """An engine that counts on from the prompt's last id. `at` maps an id to what happens before it."""

    context_window, follows_schemas = 100, True

    def __init__(self):
        self.seen, self.at, self.version, self.well, self.takes_adapters, self.checks = [], {}, 0, True, True, 0

    async def generate(self, generation):
        self.seen.append(generation)
        first, version = generation.prompt_ids[-1] + 1, self.version
        for token in range(first, end := first + generation.max_tokens):
            if isinstance(event := self.at.get(token), Exception):
                raise event
            if event:
                await event()
            yield Tokens([token], [-1.0], version, "length" if token == end - 1 else None)

    async def load_adapter(self, path, version):
        if not (self.well and self.takes_adapters):
            raise EngineError("no adapter")
        self.version = version

    async def healthy(self):
        self.checks += 1
        return self.well

    async def close(self):
        pass


@asynccontextmanager
async def pooled(count=2, check_seconds=3600, **options):
    engines = [Counter() for _ in range(count)]
    pool = Pool(engines, check_seconds, **options)
    try:
        yield pool, *engines
    finally:
        await pool.close()


async def count(pool, episode="e", **changes):
    generation = replace(Generation([0], 4, frozenset(), episode_id=episode), **changes)
    return [(token, tokens.weight_version) async for tokens in pool.generate(generation) for token in tokens.ids]


async def checked(engine, times=2):
    """Until a whole health check has begun and ended."""
    before = engine.checks
    await until(lambda: engine.checks >= before + times)


def reply(version=0):
    return [(token, version) for token in (1, 2, 3, 4)]


def episodes(engine):
    return "".join(generation.episode_id for generation in engine.seen)


async def test_episodes_are_spread_and_each_stays_with_its_server_until_it_is_forgotten():
    async with pooled(remembered=3) as (pool, a, b):
        for episode in "wxyxxwyzx":
            await count(pool, episode)
    assert (episodes(a), episodes(b)) == ("wywyx", "xxxz")


async def test_a_new_episode_goes_to_the_server_with_fewer_calls_in_flight():
    async with pooled() as (pool, a, b), aclosing(pool.generate(Generation([0], 4, frozenset(), episode_id="w"))) as w:
        await anext(w)
        for episode in "xy":
            await count(pool, episode)
    assert (episodes(a), episodes(b)) == ("w", "xy")


@pytest.mark.parametrize("fails_at", [1, 3])
async def test_another_server_goes_on_from_the_tokens_so_far(fails_at):
    async with pooled() as (pool, a, b):
        a.at[fails_at] = EngineError("gone")
        assert await count(pool, seed=7) == reply()
        assert (b.seen[0].prompt_ids, b.seen[0].max_tokens) == (list(range(fails_at)), 5 - fails_at)
        assert (b.seen[0].seed == 7) == (fails_at == 1)
        for episode in "ef":
            await count(pool, episode)
        assert (episodes(a), episodes(b)) == ("e", "eef")


@pytest.mark.parametrize("version", [0, 1])
async def test_a_reply_is_not_continued_on_other_weights(version):
    async with pooled() as (pool, a, b):
        a.at = {2: lambda: pool.load_adapter(ADAPTER, version), 3: EngineError("gone")}
        with pytest.raises(EngineError, match=r"middle of this reply: gone"):
            await count(pool)
        assert b.seen == []


async def test_a_reply_is_not_continued_on_a_server_whose_weights_have_just_changed():
    async with pooled() as (pool, a, b):
        a.at[3], b.version = EngineError("gone"), 1
        with pytest.raises(EngineError, match="middle of this reply"):
            await count(pool)


@pytest.mark.parametrize("options", [{"schema": "{}"}, {"presence_penalty": 1.0}], ids=str)
async def test_a_reply_with_a_schema_or_a_penalty_moves_only_before_its_first_token(options):
    async with pooled(3) as (pool, a, b, c):
        a.at[1] = b.at[2] = EngineError("gone")
        with pytest.raises(EngineError, match="middle of this reply"):
            await count(pool, **options)
        assert (len(b.seen), c.seen) == (1, [])


async def test_a_refusal_is_not_tried_elsewhere():
    async with pooled() as (pool, a, b):
        a.at[1] = RequestError("invalid", "bad schema")
        with pytest.raises(RequestError):
            await count(pool)
        assert b.seen == []


async def test_a_request_that_fails_everywhere_does_not_fail_the_next():
    async with pooled() as (pool, a, b):
        a.at[51] = b.at[51] = EngineError("not this one")
        with pytest.raises(EngineError, match=r"none of the 2 .*not this one"):
            await count(pool, prompt_ids=[50])
        assert await count(pool) == reply()


async def test_health_checks_take_servers_out_and_one_that_is_back_gets_the_adapter_first():
    async with pooled(check_seconds=0.005) as (pool, a, b):
        a.well = False
        await checked(a)
        await pool.load_adapter(ADAPTER, 1)
        assert await count(pool) == reply(1) and await pool.healthy()
        a.well, a.takes_adapters, b.well = True, False, False
        await checked(a)
        await checked(b)
        with pytest.raises(EngineError, match="health checks"):
            await count(pool)
        assert not await pool.healthy()
        a.takes_adapters = True
        assert await count(pool) == reply(1) and len(a.seen) == 1


async def test_a_server_that_does_not_take_an_adapter_gets_no_calls_and_if_none_does_nothing_changes():
    async with pooled() as (pool, a, b):
        a.takes_adapters = False
        await pool.load_adapter(ADAPTER, 1)
        b.takes_adapters = False
        with pytest.raises(EngineError, match="no adapter"):
            await pool.load_adapter(ADAPTER, 2)
        assert [await count(pool, episode) for episode in "ef"] == [reply(1)] * 2


async def test_a_call_leaves_a_frozen_server_once_another_is_up():
    async with pooled(check_seconds=0.005) as (pool, a, b):
        a.at[3] = asyncio.Event().wait
        call = asyncio.ensure_future(count(pool))
        await until(lambda: a.seen)
        b.well = False
        await checked(b)
        a.well = False
        await checked(a, 6)
        assert not call.done()
        b.well = True
        assert await asyncio.wait_for(call, 30) == reply()


@pytest.mark.parametrize("kind", ["vllm", "sglang"])
async def test_an_episode_keeps_its_chain_when_its_server_dies_in_mid_stream(codec_for, tmp_path, kind):
    async with behind(kind, codec_for("smollm2"), tmp_path, count=2) as (rig, first, second):
        await rig.engine.load_adapter(ADAPTER, 1)
        first.backend.script, second.backend.script = [[*rig.ids("one two"), asyncio.Event()]], [" three"]
        text = ""
        async for chunk in await rig.client().chat.completions.create(model="m", messages=[user("hi")], stream=True):
            text += chunk.choices[0].delta.content or ""
            if text == "one two":
                await first.die()
        assert text == "one two three"
        assert second.backend.seen[0][0].prompt_ids == first.backend.seen[0][0].prompt_ids + rig.ids("one two")
        await first.start()
        await second.die()
        await rig.ask([user("hi"), assistant(text), user("more")])
        [sample], (generation, ids) = samples(rig.trace()), first.backend.seen[-1]
        assert list(sample.input_ids) == generation.prompt_ids + ids
        assert (first.backend.loaded, [call.weight_version for call in rig.trace().calls]) == ([ADAPTER], [1, 1])
