"""Retries, side calls, and whatever else an agent does beside its task."""

import asyncio

import openai
import pytest

from rolltap.traces.samples import chains, samples
from rolltap.traces.store.check import check
from rolltap.traces.store.reader import TraceReader
from scripted import assistant, running, tool, until, user

AGAIN = {"X-Stainless-Retry-Count": "1"}


def facts(trace):
    return [(call.status, call.new_chain) for call in trace.calls]


def system(text):
    return {"role": "system", "content": text}


async def test_an_engine_that_loses_a_connection_has_failed_and_its_client_has_not_left(rig):
    await rig.ask([user("a")])
    rig.engine.script = [[500, ConnectionResetError("the engine's own")]]
    status, _ = await rig.post("/e/e1/v1/chat/completions", {"model": "any", "messages": [user("b")]})
    assert (status, rig.trace().calls[-1].status) == (503, "failed")
    _, ended = await rig.post("/episodes/e1/end")
    assert ended["status"] == "error"


@pytest.mark.parametrize("n", [1, 2])
async def test_a_reply_that_was_sent_too_late_is_undelivered_once_the_client_retries(rig, n):
    history = [user("a"), assistant((await rig.ask([user("a")])).message.content), user("b")]
    rig.engine.script = ["late"] * n + ["in time"]
    await rig.ask(history, n=n)
    await rig.ask(history, extra_headers=AGAIN)
    await rig.ask([*history, assistant("in time"), user("c")])
    assert [call.status for call in rig.trace().calls[1 : 1 + n]] == ["undelivered"] * n
    assert [[call.reply.content for call in chain] for chain in chains(rig.trace())] == [["ok", "in time", "ok"]]
    assert check(TraceReader(rig.folder)).problems == []


async def test_a_reply_that_was_continued_stays_delivered(rig):
    await rig.ask([user("a")])
    await rig.ask([user("a"), assistant("ok"), user("b")])
    await rig.ask([user("a")], extra_headers=AGAIN)
    assert facts(rig.trace()) == [("delivered", "first"), ("delivered", None), ("delivered", "retry")]


@pytest.mark.parametrize("episode", ["e1", None])
async def test_a_repeat_of_the_last_call_before_a_restart_takes_its_place(codec_for, tmp_path, episode):
    history = [user("a"), assistant("ok"), user("b")]
    async with running(codec_for("smollm2"), tmp_path) as rig:
        await rig.ask(history[:1], episode)
        await rig.ask(history, episode)
    async with running(codec_for("smollm2"), tmp_path) as rig:
        await rig.ask(history, episode)
        await rig.ask(history, episode)
    [trace] = TraceReader(tmp_path)
    assert facts(trace) == [("delivered", "first"), ("undelivered", None), ("delivered", None), ("delivered", "branch")]


@pytest.mark.parametrize(("then", "status"), [("a", "done"), ("b", "error")])
async def test_an_engine_s_fault_voids_the_episode_unless_a_retry_made_it_good(rig, then, status):
    rig.engine.script = [[500, RuntimeError("out of memory")]]
    with pytest.raises(openai.InternalServerError):
        await rig.ask([user("a")])
    await rig.ask([user(then)])
    assert (await rig.post("/episodes/e1/end"))[1]["status"] == status


async def test_a_billing_line_that_changes_keeps_one_chain(rig):
    history = [user("a")]
    for turn in range(3):
        opening = system(f"x-anthropic-billing-header: cc_version=2; cch={turn};\nBe brief.")
        history += [assistant((await rig.ask([opening, *history])).message.content), user("more")]
    assert [call.new_chain for call in rig.trace().calls] == ["first", None, None]
    assert rig.trace().calls[0].ignored == ("system.billing_line",)
    assert rig.prompt_text().startswith("<|im_start|>system\nBe brief.<|im_end|>")


async def test_side_calls_are_recorded_and_neither_trained_nor_in_the_task_s_way(rig):
    rules = [{"phrase": "Name this"}, {"model": "small", "phrase": "Who speaks"}]
    key = (await rig.post("/episodes", {"side_calls": rules}))[1]["episode_id"]
    history = [user("Who speaks French?"), assistant("ok")]
    rig.engine.script = ["A title", "ok", "The user"]
    await rig.ask([system("Name this conversation."), user("a")], key)
    await rig.ask(history[:1], key)
    await rig.client(key).chat.completions.create(model="small", messages=[*history, user("Who speaks next?")])
    await rig.ask([*history, user("go on")], key)

    trace = rig.trace(key)
    expected = [("side", "first"), ("task", "first"), ("side", "branch"), ("task", None)]
    assert [(call.purpose, call.new_chain) for call in trace.calls] == expected
    [sample] = samples(trace)
    assert sum(sample.loss_mask) == 2 * len([*rig.ids("ok"), 2])
    assert check(TraceReader(rig.folder)).problems == []
    assert (await rig.post("/episodes", {"side_calls": [{}]}))[0] == 400


async def test_a_whole_number_that_javascript_writes_back_without_its_point_keeps_the_chain(rig):
    tools = [tool("wait", seconds="number")]
    rig.engine.script = ['<tool_call>{"name": "wait", "arguments": {"seconds": [1.0, 1e3]}}</tool_call>']
    await rig.ask([user("a")], tools=tools)
    call = {"id": "1", "type": "function", "function": {"name": "wait", "arguments": '{"seconds":[1,1000]}'}}
    await rig.ask([user("a"), {"role": "assistant", "tool_calls": [call]}, user("b")], tools=tools)
    assert len(chains(rig.trace())) == 1


async def test_an_option_that_the_template_never_reads_is_ignored_and_keeps_the_chain(rig):
    await rig.ask([user("a")])
    await rig.ask([user("a"), assistant("ok"), user("b")], extra_body={"chat_template_kwargs": {"enable_thinking": 1}})
    second = rig.trace().calls[1]
    assert (second.new_chain, second.ignored) == (None, ("thinking",))


async def test_an_episode_moves_between_two_gateways_on_one_folder(codec_for, tmp_path):
    history = [user("start")]
    async with running(codec_for("smollm2"), tmp_path) as one, running(codec_for("smollm2"), tmp_path) as other:
        for rig in (one, other, one, other, other, one):
            history += [assistant((await rig.ask(history)).message.content), user("go on")]
        assert (await other.post("/episodes/e1/end"))[1]["calls"] == 6
        with pytest.raises(openai.ConflictError):
            await one.ask(history)
    assert [len(chain) for chain in chains(one.trace())] == [6]


@pytest.mark.parametrize("episode", ["e1", None])
async def test_defaults_that_an_agent_adds_to_a_call_keep_the_chain_and_a_later_edit_does_not(rig, episode):
    tools, history = [tool("edit", path="string", all="boolean")], [user("a")]
    rig.engine.default = '<tool_call>{"name": "edit", "arguments": {"path": "x"}}</tool_call>'
    for _ in range(3):
        call = (await rig.ask(history, episode, tools=tools)).message.tool_calls[0].model_dump()
        call["function"]["arguments"] = '{"path": "x", "all": false}'
        history += [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": "done"}]
    assert "false" not in rig.prompt_text()

    history[3]["tool_calls"][0]["function"]["arguments"] = '{"path": "pruned"}'
    await rig.ask(history, episode, tools=tools)
    assert "pruned" in rig.prompt_text()
    [trace] = TraceReader(rig.folder)
    assert [call.new_chain for call in trace.calls] == ["first", None, None, "reply_changed"]
    assert "false" in trace.calls[1].messages[0].tool_calls[0].arguments
    assert check(TraceReader(rig.folder)).problems == []


async def test_the_retry_of_a_failed_call_does_not_blame_its_twin(rig):
    rig.engine.script = [[RuntimeError("busy")], "twin"]
    with pytest.raises(openai.InternalServerError):
        await rig.ask([user("a")])
    await rig.ask([user("a")])
    await rig.ask([user("a")], extra_headers=AGAIN)
    assert [call.status for call in rig.trace().calls] == ["failed", "delivered", "delivered"]


async def test_a_reply_taken_for_undelivered_is_delivered_once_it_is_continued(rig):
    rig.engine.script = ["first", "second"]
    await rig.ask([user("a")])
    await rig.ask([user("a")], extra_headers=AGAIN)
    await rig.ask([user("a"), assistant("first"), user("b")])
    assert [[call.reply.content for call in chain] for chain in chains(rig.trace())] == [["first", "ok"], ["second"]]


async def test_an_unnamed_retry_goes_to_the_episode_that_saw_it(rig):
    history = [user("a"), assistant("ok"), user("b")]
    await rig.ask(history[:1], None)
    await rig.ask(history[:1], None, extra_headers=AGAIN)
    await rig.ask(history[:1], None)
    rig.engine.script = [[RuntimeError("busy")]]
    with pytest.raises(openai.InternalServerError):
        await rig.ask(history, None)
    await rig.ask(history, None)
    await rig.ask([*history[:2], user("the twin's")], None)
    assert [[call.status for call in trace.calls] for trace in TraceReader(rig.folder)] == [
        ["undelivered", "delivered", "delivered"],
        ["delivered", "failed", "delivered"],
    ]


async def test_an_unnamed_call_never_lands_in_an_episode_that_has_ended(rig):
    await rig.ask([user("a")], None)
    [ended] = TraceReader(rig.folder).episode_ids()
    await rig.post(f"/episodes/{ended}/end")
    await rig.ask([user("a"), assistant("ok"), user("b")], None)
    assert [len(trace.calls) for trace in TraceReader(rig.folder)] == [1, 1]


async def test_a_call_in_flight_does_not_reopen_an_episode_that_another_gateway_ended(codec_for, tmp_path):
    async with running(codec_for("smollm2"), tmp_path) as one, running(codec_for("smollm2"), tmp_path) as other:
        one.engine.script = [[gate := asyncio.Event(), 500, 2]]
        late = asyncio.create_task(one.ask([user("a")]))
        await until(lambda: one.engine.running)
        await other.ask([user("b")])
        await other.post("/episodes/e1/end", {"status": "timeout"})
        gate.set()
        with pytest.raises(openai.ConflictError):
            await late
    assert (one.trace().episode.status, len(chains(one.trace()))) == ("timeout", 1)


async def test_a_failed_side_call_voids_no_episode(rig):
    key = (await rig.post("/episodes", {"side_calls": [{"phrase": "title"}]}))[1]["episode_id"]
    await rig.ask([user("a")], key)
    rig.engine.script = [[RuntimeError("busy")]]
    with pytest.raises(openai.InternalServerError):
        await rig.ask([user("a title")], key)
    assert (await rig.post(f"/episodes/{key}/end"))[1]["status"] == "done"
