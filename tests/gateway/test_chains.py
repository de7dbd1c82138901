"""What is trained is what was sampled."""

import asyncio
import json
import random
import re

import openai
import pytest

from rolltap.traces.samples import chains, samples, token_ids
from rolltap.traces.store.check import check
from rolltap.traces.store.reader import TraceReader
from scripted import assistant, running, tool, until, user

TOOLS = [tool("run", command="string", retries="integer")]
HERMES = '<tool_call>\n{"name": "run", "arguments": {"command":"ls",  "retries":2}}\n</tool_call>'
XML = (
    "<tool_call>\n<function=run>\n<parameter=command>\nls\n</parameter>\n"
    "<parameter=retries>\n2\n</parameter>\n</function>\n</tool_call>"
)
CALLS = {
    "smollm2": HERMES,
    "qwen2_5": HERMES,
    "qwen3": "<think>\nLook first.\n</think>\n\n" + HERMES,
    "qwen3_instruct_2507": HERMES,
    "qwen3_coder": XML,
    "qwen3_5_think": "Look first.\n</think>\n\n" + XML,
    "llama3_1": '{"name": "run", "parameters": {"command":"ls",  "retries":2}}',
}


def trained(trace):
    return [token for s in samples(trace) for token, loss in zip(s.input_ids, s.loss_mask, strict=True) if loss]


def reasons(trace):
    return [call.new_chain for call in trace.calls]


async def test_sampled_ids_are_never_encoded_again(rig):
    split = rig.ids("he") + rig.ids("llo")
    assert split != rig.ids("hello")
    rig.engine.script = [[*split, 2]]
    assert (await rig.ask([user("hi")])).message.content == "hello"
    await rig.ask([user("hi"), assistant("hello"), user("again")])

    (first, _), (second, reply) = rig.engine.seen
    suffix = rig.ids("\n<|im_start|>user\nagain<|im_end|>\n<|im_start|>assistant\n")
    assert second.prompt_ids == [*first.prompt_ids, *split, 2, *suffix]
    [sample] = samples(rig.trace())
    assert list(sample.input_ids) == second.prompt_ids + reply
    assert trained(rig.trace()) == [*split, 2, *reply]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("template", CALLS)
async def test_a_tool_call_sent_back_in_another_spelling_keeps_the_chain(rig, template, stream):
    rig.engine.script = [CALLS[template]]
    choice = await rig.ask([user("list")], tools=TOOLS, stream=stream)
    [call] = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content, call.function.name) == ("tool_calls", None, "run")
    assert json.loads(call.function.arguments) == {"command": "ls", "retries": 2}

    function = {"name": "run", "arguments": '{ "retries":2,"command":"ls" }'}
    echoed = assistant("") | {"tool_calls": [{"id": "other", "type": "function", "function": function}]}
    result = {"role": "tool", "tool_call_id": "other", "content": [{"type": "text", "text": "a.txt"}]}
    await rig.ask([user([{"type": "text", "text": "list"}]), echoed, result], tools=TOOLS, stream=stream)

    assert reasons(rig.trace()) == ["first", None]
    assert CALLS[template] in rig.prompt_text()  # with its reasoning, which the client dropped
    assert "a.txt" in rig.prompt_text().partition(CALLS[template])[2]


@pytest.mark.parametrize("ending", [{"max_tokens": 3}, {"stop": "four"}])
async def test_an_end_token_that_the_template_adds_carries_no_loss(rig, ending):
    rig.engine.script = ["one two three four five"]
    first = await rig.ask([user("count")], **ending)
    assert first.finish_reason == ("length" if "max_tokens" in ending else "stop")
    await rig.ask([user("count"), assistant(first.message.content.strip()), user("more")])

    [sample], call = samples(rig.trace()), rig.trace().calls[0]
    assert list(call.sampled_ids) == rig.ids("one two three" if "max_tokens" in ending else "one two three four")
    assert (sample.input_ids[call.length], sample.loss_mask[call.length]) == (2, 0)


@pytest.mark.parametrize(
    ("messages", "options", "reason"),
    [
        ([user("a")], {}, "retry"),
        ([user("a"), user("that was wrong")], {}, "reply_changed"),
        ([user("a"), assistant("edited"), user("b")], {}, "reply_changed"),
        ([user("a summary")], {}, "history_changed"),
        ([user("a"), assistant("ok"), user("b")], {"tools": TOOLS}, "tools_changed"),
        (
            [user("a"), assistant("ok"), user("b")],
            {"extra_body": {"chat_template_kwargs": {"enable_thinking": True}}},
            "template_changed",
        ),
    ],
)
@pytest.mark.parametrize("template", ["qwen3"])
async def test_a_new_chain_says_why(rig, messages, options, reason):
    await rig.ask([user("a")])
    await rig.ask(messages, **options)
    trace = rig.trace()
    assert reasons(trace) == ["first", reason]
    assert [list(s.input_ids) for s in samples(trace)] == [g.prompt_ids + ids for g, ids in rig.engine.seen]
    assert trace.calls[1].shared_tokens > 0


@pytest.mark.parametrize("seed", range(4))
async def test_any_mix_of_turns_branches_and_sub_agents_trains_each_token_once_in_its_context(rig, seed):
    rng = random.Random(seed)
    histories = [[user("main")]]
    for turn in range(30):
        history = rng.choice([*histories[-3:], rng.choice(histories), [user(f"sub-agent {turn}")]])
        n = rng.choice([1, 1, 2])
        rig.engine.script = [[*(rng.randrange(1000, 9000) for _ in range(rng.randint(1, 5))), 2] for _ in range(n)]
        answer = await rig.client().chat.completions.create(model="m", messages=history, n=n)
        reply = rng.choice([rng.choice(answer.choices).message.content] * 4 + ["rewritten"])
        histories.append([*history, assistant(reply), user(f"turn {turn}")])

    found = [s.input_ids[: at + 1] for s in samples(rig.trace()) for at, loss in enumerate(s.loss_mask) if loss]
    sampled = [(*g.prompt_ids, *ids[: at + 1]) for g, ids in rig.engine.seen for at in range(len(ids))]
    assert sorted(found) == sorted(sampled)
    assert len(chains(rig.trace())) == sum(reason is not None for reason in reasons(rig.trace()))
    assert check(TraceReader(rig.folder)).problems == []


async def test_a_reply_that_the_client_gave_up_on_is_cancelled_and_not_trained(rig):
    await rig.ask([user("a")])
    history = [user("a"), assistant("ok"), user("b")]
    rig.engine.script = [[500, asyncio.Event()]]
    waiting = asyncio.create_task(rig.ask(history))
    await until(lambda: len(rig.engine.seen) == 2)
    waiting.cancel()
    await until(lambda: len(rig.trace().calls) == 2)
    assert rig.engine.running == 0

    await rig.ask(history)
    assert [call.status for call in rig.trace().calls] == ["delivered", "undelivered", "delivered"]
    assert len(chains(rig.trace())) == 1
    assert 500 not in trained(rig.trace())


async def test_cost_follows_new_tokens(rig, monkeypatch):
    encoded = []
    encode = rig.gateway.codec._encode
    monkeypatch.setattr(
        rig.gateway.codec, "_encode", lambda text, *a, **kw: encoded.append(len(text)) or encode(text, *a, **kw)
    )
    history = [user("start")]
    for _ in range(40):
        history += [assistant((await rig.ask(history, tools=TOOLS)).message.content), user("go on")]
    later = rig.trace().calls[1:]
    assert len(set(encoded[1:])) == len({(len(c.prompt_ids), c.messages, c.tools, c.added) for c in later}) == 1
    assert later[-1].shared_tokens > 40 * len(later[-1].prompt_ids)


@pytest.mark.parametrize("episode", ["e1", None])
async def test_a_chain_goes_on_after_leaving_memory_and_after_a_restart(codec_for, tmp_path, episode):
    history = [user("start")]
    for _ in range(2):
        async with running(codec_for("smollm2"), tmp_path, max_bytes=0) as rig:
            for _ in range(2):
                history += [assistant((await rig.ask(history, episode)).message.content), user("go on")]
                await until(lambda: len(rig.gateway.episodes) == 0)
    [trace] = TraceReader(tmp_path)
    assert reasons(trace) == ["first", None, None, None]
    assert token_ids(trace.calls[-1], {c.call_id: c for c in trace.calls})[:-2] == rig.engine.seen[-1][0].prompt_ids


async def test_unnamed_conversations_that_are_word_for_word_alike_stay_apart(rig):
    for history in ([user("a")], [user("a"), assistant("ok"), user("b")]):
        await asyncio.gather(rig.ask(history, None), rig.ask(history, None))
    assert [reasons(trace) for trace in TraceReader(rig.folder)] == [["first", None]] * 2


async def test_an_unnamed_call_never_joins_a_named_episode(rig):
    await rig.ask([user("a")], "named")
    await rig.ask([user("a"), assistant("ok"), user("b")], None)
    assert [len(trace.calls) for trace in TraceReader(rig.folder)] == [1, 1]


async def test_a_call_that_cannot_be_recorded_fails(rig, monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    await rig.ask([user("a")])
    with monkeypatch.context() as patch:
        patch.setattr("os.fsync", full)
        for stream in (False, True):
            with pytest.raises(openai.APIError, match="No space left"):
                await rig.ask([user("b")], stream=stream)
    await rig.ask([user("c")])
    assert [call.messages[0].content for call in rig.trace().calls] == ["a", "c"]


@pytest.mark.parametrize("template", ["qwen3"])
@pytest.mark.parametrize("episode", ["e1", None])
@pytest.mark.parametrize("restart", [False, True])
async def test_of_two_replies_that_differ_only_in_reasoning_each_client_continues_its_own(
    codec_for, template, tmp_path, episode, restart
):
    call, tools = '<tool_call>{"name": "ls", "arguments": {}}</tool_call>', [tool("ls")]

    async def go_on(rig):
        for plan, reply in replies.items():
            sent = {"role": "assistant", "tool_calls": [reply.tool_calls[0].model_dump()]}
            await rig.ask([user("hi"), sent, {"role": "tool", "content": "a"}], episode, tools=tools)
            assert f"plan {plan}" in rig.prompt_text()

    async with running(codec_for(template), tmp_path) as rig:
        rig.engine.script = [f"<think>plan {plan}</think>{call}" for plan in "AB"]
        replies = {plan: (await rig.ask([user("hi")], episode, tools=tools)).message for plan in "AB"}
        if not restart:
            return await go_on(rig)
    async with running(codec_for(template), tmp_path) as rig:
        await go_on(rig)


async def test_of_two_calls_that_continue_one_reply_at_once_one_is_a_branch(rig):
    history = [user("hi"), assistant((await rig.ask([user("hi")])).message.content)]
    rig.engine.default = [gate := asyncio.Event(), *rig.ids("ok"), min(rig.gateway.codec.stop_ids)]
    both = asyncio.gather(*(rig.ask([*history, user(text)]) for text in "ab"))
    await until(lambda: rig.engine.running == 2)
    gate.set()
    await both
    assert [[call.new_chain for call in chain] for chain in chains(rig.trace())] == [["first", None], ["branch"]]


async def test_text_that_the_template_drops_counts_towards_memory(codec_for, tmp_path):
    async with running(codec_for("smollm2"), tmp_path, max_bytes=640_000) as rig:
        for episode in "abc":
            await rig.ask([user("hi"), assistant("a") | {"reasoning_content": "x" * 400_000}, user("more")], episode)
        assert len(rig.gateway.episodes) == 1


@pytest.mark.parametrize("template", ["qwen3", "qwen3_5_think", "qwen3_6", "qwen3_vl", "llama3_1"])
async def test_every_system_message_reaches_the_model_in_its_place(rig, template):
    history = [{"role": "system", "content": "ONE"}, {"role": "developer", "content": "TWO"}, user("THREE")]
    rig.engine.default = "</think>FOUR" if template in ("qwen3_5_think", "qwen3_6") else "FOUR"
    await rig.ask(history)
    await rig.ask([*history, assistant("FOUR"), {"role": "system", "content": "FIVE"}, user("SIX")])
    assert re.findall("ONE|TWO|THREE|FOUR|FIVE|SIX", rig.prompt_text()) == [
        "ONE",
        "TWO",
        "THREE",
        "FOUR",
        "FIVE",
        "SIX",
    ]
    recast = template not in ("qwen3", "llama3_1")
    assert [(call.new_chain, call.ignored) for call in rig.trace().calls][1] == (None, ("messages.role",) * recast)


async def test_results_after_a_named_response_go_in_their_calls_order(rig):
    responses, tools = rig.client().responses, [{"type": "function", "name": "read", "parameters": {}}]
    rig.engine.script = ['<tool_call>{"name": "read", "arguments": {}}</tool_call>' * 2]
    first = await responses.create(model="m", input="a", tools=tools)
    results = [
        {"type": "function_call_output", "call_id": call.call_id, "output": f"RESULT{place}"}
        for place, call in enumerate(first.output)
    ]
    await responses.create(model="m", input=results[::-1], tools=tools, previous_response_id=first.id)
    assert re.findall(r"RESULT\d", rig.prompt_text()) == ["RESULT0", "RESULT1"]
