"""Plain Completions, as the openai SDK sees it."""

import asyncio

import openai
import pytest

from openai_checks import assert_one_exact_chain
from rolltap.gateway.engines.base import EngineError
from rolltap.traces.samples import samples

pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")  # the SDK, of this whole API
both_ways = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


async def complete(rig, prompt, stream=False, **options):
    """Each choice's text and finish reason, and the usage."""
    create = rig.client().completions.create
    if stream:
        options |= {"stream": True, "stream_options": {"include_usage": True}}
        chunks = [chunk async for chunk in await create(model="m", prompt=prompt, **options)]
    else:
        chunks = [await create(model="m", prompt=prompt, **options)]
    choices = {}
    for choice in (choice for chunk in chunks for choice in chunk.choices):
        choices[choice.index] = (choices.get(choice.index, ("",))[0] + choice.text, choice.finish_reason)
    return [choices[index] for index in sorted(choices)], chunks[-1].usage


@both_ways
@pytest.mark.parametrize("as_ids", [False, True], ids=["text", "ids"])
async def test_a_growing_prompt_is_one_chain_with_exact_ids(rig, stream, as_ids):
    pieces = [*rig.ids("he"), *rig.ids("llo")]
    assert pieces != rig.ids("hello")
    rig.engine.script = [pieces, " you"]
    first = rig.ids("Say:\n") if as_ids else "Say:\n"
    assert (await complete(rig, first, stream, max_tokens=2))[0] == [("hello", "length")]
    second = first + (pieces + rig.ids("\nTo") if as_ids else "hello\nTo")
    choices, usage = await complete(rig, second, stream)
    assert choices == [(" you", "stop")] and rig.prompt_text() == "Say:\nhello\nTo"
    assert (usage.prompt_tokens, usage.completion_tokens) == (len(rig.engine.seen[1][0].prompt_ids), 2)
    assert_one_exact_chain(rig)


@both_ways
async def test_choices_and_stop_strings(rig, stream):
    rig.engine.script = ["one two three", "a b"]
    choices, usage = await complete(rig, ["Count"], stream, n=2, stop="wo")
    assert choices == [("one t", "stop"), ("a b", "stop")]
    assert (usage.completion_tokens, len(samples(rig.trace()))) == (5, 2)


@both_ways
@pytest.mark.parametrize("template", ["qwen3"])
async def test_markup_in_the_reply_stays_text(rig, stream):
    rig.engine.script = [text := '<think> a </think> <tool_call>{"name": "a", "arguments": {}}</tool_call>']
    assert (await complete(rig, "x", stream, max_tokens=100))[0] == [(text, "stop")]


async def test_a_token_reaches_the_client_before_the_next_is_sampled(rig):
    go_on = asyncio.Event()
    rig.engine.script = [[*rig.ids("one"), go_on, EngineError("it died")]]
    stream = await rig.client().completions.create(model="m", prompt="x", stream=True)
    assert (await anext(stream)).choices[0].text == "one"
    go_on.set()
    with pytest.raises(openai.APIError, match="it died"):
        await anext(stream)


async def test_token_limits(rig):
    window = rig.engine.context_window
    for options in ({}, {"max_tokens": None}, {"max_tokens": window}):
        await complete(rig, [500, 501], **options)
    assert [generation.max_tokens for generation, _ in rig.engine.seen] == [16, window - 2, window - 2]
    with pytest.raises(openai.BadRequestError, match=f"maximum context length is {window} tokens") as error:
        await complete(rig, [500] * window)
    assert error.value.code == "context_length_exceeded"


async def test_fields_with_no_effect_are_recorded(rig):
    await complete(rig, [[500]], user="ann", echo=False)
    assert rig.trace().calls[0].ignored == ("user",)


@pytest.mark.parametrize(
    "body",
    [
        *({"prompt": prompt} for prompt in ("", [], [[]], None, ["a", "b"], [[1], [2]], [1, "a"], [-1], [10**8])),
        {"echo": True},
        {"suffix": "the end"},
    ],
    ids=str,
)
async def test_what_cannot_be_served_is_refused_by_name(rig, body):
    status, answer = await rig.post("/v1/completions", {"prompt": "x"} | body)
    assert status == 400 and answer["error"]["param"].startswith(*body)
