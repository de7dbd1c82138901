"""Clients that name no episode each get one of their own, however alike they begin."""

import asyncio
import os
import random
import threading

import aiohttp
import pytest

from rolltap.gateway.episodes import auto_assign
from rolltap.traces.store.reader import TraceReader
from scripted import assistant, running, tool, until, user

CLIENTS = 300
HI = [user("hi")]


async def chat(rig, messages, **options):
    status, body = await rig.post("/v1/chat/completions", {"messages": messages, **options})
    return body["choices"][0]["message"] if status == 200 else status


async def go_on(rig, client, **options):
    return await chat(rig, [*HI, assistant("ok"), user(f"I am {client}")], **options)


def said_by_episode(folder):
    return sorted([call.messages[-1].content for call in trace.calls] for trace in TraceReader(folder))


def one_episode_each(clients):
    return sorted(["hi", f"I am {client}"] for client in range(clients))


async def test_clients_that_share_a_first_prompt_and_reply(rig):
    await asyncio.gather(*(chat(rig, HI) for _ in range(CLIENTS)))
    await asyncio.gather(*(go_on(rig, client) for client in range(CLIENTS)))
    assert said_by_episode(rig.folder) == one_episode_each(CLIENTS)


@pytest.mark.parametrize("remembered", [1, 1000])
async def test_any_interleaving_even_when_replies_leave_memory(rig, monkeypatch, remembered):
    monkeypatch.setattr(auto_assign, "OPEN_ENDS", remembered)
    rng = random.Random(0)

    async def client(number):
        messages = []
        for text in ["hi", "the same again", f"I am {number}", f"bye from {number}"]:
            await asyncio.sleep(rng.random() / 10)
            messages.append(user(text))
            messages.append(await chat(rig, messages))

    await asyncio.gather(*map(client, range(30)))
    expected = sorted(["hi", "the same again", f"I am {number}", f"bye from {number}"] for number in range(30))
    assert said_by_episode(rig.folder) == expected


async def test_a_reply_that_is_found_on_disk_before_it_is_synced(rig, monkeypatch):
    synced = threading.Event()
    monkeypatch.setattr(os, "fsync", lambda descriptor: synced.wait(10))
    first = asyncio.create_task(chat(rig, HI))
    await until(lambda: said_by_episode(rig.folder) == [["hi"]])
    second = asyncio.create_task(go_on(rig, 0))
    await asyncio.sleep(0.2)
    synced.set()
    await asyncio.gather(first, second)
    (trace,) = TraceReader(rig.folder)
    assert [call.parent_id for call in trace.calls] == [None, trace.calls[0].call_id]


async def test_a_restart_between_their_turns(codec_for, tmp_path):
    async with running(codec_for("smollm2"), tmp_path) as rig:
        await asyncio.gather(*(chat(rig, HI) for _ in range(CLIENTS)))
        await asyncio.gather(*(go_on(rig, client) for client in range(10)))
    async with running(codec_for("smollm2"), tmp_path) as rig:
        await asyncio.gather(*(chat(rig, HI) for _ in range(10)))
        await asyncio.gather(*(go_on(rig, client) for client in range(10, CLIENTS + 10)))
    assert said_by_episode(tmp_path) == one_episode_each(CLIENTS + 10)


async def test_an_outage_that_fails_every_first_call(rig):
    outage = asyncio.Event()
    rig.engine.script = [[outage, RuntimeError("down")]] * CLIENTS
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as rig.http:
        first_tries = asyncio.gather(*(chat(rig, HI) for _ in range(CLIENTS)))
        await until(lambda: rig.engine.running == CLIENTS)
        outage.set()
        assert set(await first_tries) == {503}
        await asyncio.gather(*(chat(rig, HI) for _ in range(CLIENTS)))
    statuses = [[call.status for call in trace.calls] for trace in TraceReader(rig.folder)]
    assert statuses == [["failed", "delivered"]] * CLIENTS


async def test_a_refused_request_leaves_its_reply_to_be_continued(rig):
    for _ in range(3):
        await chat(rig, HI)
    assert await go_on(rig, "too long " * 5000) == 400
    for client in range(3):
        await go_on(rig, client)
    assert said_by_episode(rig.folder) == one_episode_each(3)


async def test_clients_that_rewrite_a_later_reply(rig):
    for _ in range(3):
        await chat(rig, HI)
    for client in range(2):
        await go_on(rig, client)
    for client in range(2):
        await chat(rig, [*HI, assistant("ok"), user(f"I am {client}"), assistant("edited"), user(f"bye {client}")])
    assert said_by_episode(rig.folder) == [["hi"], ["hi", "I am 0", "bye 0"], ["hi", "I am 1", "bye 1"]]


async def test_equal_choices_of_one_request_are_one_client_s(rig):
    for _ in range(3):
        await chat(rig, HI, n=2)
    for client in range(3):
        await go_on(rig, client)
    assert [len(trace.calls) for trace in TraceReader(rig.folder)] == [3, 3, 3]


async def test_tools_and_the_model_s_name_tell_clients_apart(rig):
    settings = [{"model": "a"}, {"model": "b"}, {"model": "b", "tools": [tool("ls")]}]
    for options in settings:
        await chat(rig, HI, **options)
    for client, options in enumerate(settings):
        await go_on(rig, client, **options)
    for trace in TraceReader(rig.folder):
        first, second = trace.calls
        assert (second.requested_model, second.new_chain) == (first.requested_model, None)


async def test_plain_prompts_that_share_a_start(rig):
    for _ in range(5):
        await rig.post("/v1/completions", {"prompt": "hi"})
    for client in range(5):
        await rig.post("/v1/completions", {"prompt": f"hiok<|im_end|>I am {client}"})
    assert said_by_episode(rig.folder) == one_episode_each(5)
