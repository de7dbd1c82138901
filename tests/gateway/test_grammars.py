"""Required tool calls and response schemas, on a random model, which would never write one by itself."""

import asyncio
import json

import openai
import pytest
import torch
import transformers

from rolltap.gateway.engines.embedded.engine import EmbeddedEngine
from rolltap.gateway.engines.embedded.masks import Grammars
from rolltap.gateway.engines.embedded.models import load_model
from rolltap.orchestrator.config import load_config
from rolltap.traces.samples import samples
from rolltap.trainer.advantages import Batch, TrainingSample
from rolltap.trainer.backends.trl_trainer import EpisodeTrainer, load_policy
from scripted import MODEL, running, user

COLOURS = ["red", "green", "deep blue"]
PAINT = {
    "type": "object",
    "properties": {"colour": {"type": "string", "enum": COLOURS}, "coats": {"$ref": "#/$defs/few"}},
    "required": ["colour", "coats"],
    "$defs": {"few": {"type": "integer", "minimum": 1, "maximum": 3}},
}
TOOLS = [
    {"type": "function", "function": {"name": "paint", "parameters": PAINT}},
    {"type": "function", "function": {"name": "rest"}},
]
NAMED = {"type": "function", "function": {"name": "paint"}}
NO_REASONING = {"chat_template_kwargs": {"enable_thinking": False}}


def held_to(schema):
    return {"type": "json_schema", "json_schema": {"name": "reply", "schema": schema}}


def is_paint(arguments):
    return list(arguments) == ["colour", "coats"] and arguments["colour"] in COLOURS and arguments["coats"] in (1, 2, 3)


@pytest.fixture
async def rig(codec_for, template, tiny_model, tmp_path):
    codec = codec_for(template)
    engine = EmbeddedEngine(tiny_model(vocab_size=codec.vocabulary + 5, num_hidden_layers=1), 2048, codec=codec)
    async with running(codec, tmp_path, engine) as rig:
        yield rig
    await engine.close()


@pytest.mark.parametrize("template", ["smollm2", "qwen2_5", "qwen3_6", "llama3_1"])
async def test_a_named_tool_is_called_in_the_models_own_format(rig):
    seen = set()
    for seed in range(8):
        options = {"tools": TOOLS, "tool_choice": NAMED, "seed": seed, "max_tokens": 200, "extra_body": NO_REASONING}
        choice = await rig.ask([user("Go.")], f"e{seed}", stream=seed % 2 == 0, **options)
        [call] = choice.message.tool_calls
        assert (choice.finish_reason, call.function.name) == ("tool_calls", "paint")
        assert is_paint(json.loads(call.function.arguments))
        assert "tool_choice" not in rig.trace(f"e{seed}").calls[0].ignored
        seen.add(call.function.arguments)
    assert len(seen) > 1


AB = {"type": "string", "enum": ["a", "b"]}


def taking(argument, **more):
    return {"type": "object", "properties": {"x": argument}, "required": ["x"], **more}


@pytest.mark.parametrize("template", ["smollm2", "qwen3_6"])
async def test_schemas_as_libraries_write_them_give_arguments_that_fit(rig):
    definitions = {"$defs": {"ab": AB, "whole": taking(AB)}}
    schemas = [
        {"$ref": "#/$defs/whole", **definitions},
        {"allOf": [taking(AB)], "additionalProperties": False, "properties": {"x": {}}},
        taking({"$ref": "#/$defs/ab"}, **definitions),
        taking({"type": ["string", "null"], "enum": ["a", "b", None]}),
        taking({"anyOf": [AB, {"type": "null"}]}),
        taking({"const": "a"}),
        taking(AB | {"format": "enum", "pattern": r"\b\w", "description": None}),
    ]
    for number, schema in enumerate(schemas):
        tools = [{"type": "function", "function": {"name": "paint", "parameters": schema}}]
        options = {"tools": tools, "tool_choice": NAMED, "seed": number, "max_tokens": 99, "extra_body": NO_REASONING}
        [call] = (await rig.ask([user("Go.")], f"e{number}", **options)).message.tool_calls
        assert json.loads(call.function.arguments)["x"] in ("a", "b", None), schema


async def test_geminis_allowed_names_and_anthropics_single_call_hold(rig):
    names = ["one", "two", "three"]
    gemini = {
        "contents": [{"role": "user", "parts": [{"text": "Go."}]}],
        "tools": [{"functionDeclarations": [{"name": name} for name in names]}],
        "toolConfig": {"functionCallingConfig": {"mode": "ANY", "allowedFunctionNames": names[:2]}},
        "generationConfig": {"maxOutputTokens": 400},
    }
    anthropic = {
        "model": "any",
        "max_tokens": 400,
        "messages": [user("Go.")],
        "tools": [{"name": name, "input_schema": {"type": "object"}} for name in names],
        "tool_choice": {"type": "any", "disable_parallel_tool_use": True},
    }
    await rig.post("/e/g/v1beta/models/any:generateContent", gemini)
    await rig.post("/e/a/v1/messages", anthropic)
    [by_gemini], [by_anthropic] = rig.trace("g").calls, rig.trace("a").calls
    assert "two" in by_gemini.grammar and "three" not in by_gemini.grammar
    assert len(by_anthropic.reply.tool_calls) == 1 and ")*" not in by_anthropic.grammar
    assert by_gemini.ignored == by_anthropic.ignored == ()


async def test_required_leaves_the_choice_of_tool_to_the_model(rig):
    options = {"tools": TOOLS, "tool_choice": "required", "parallel_tool_calls": False, "temperature": 2}
    choices = [await rig.ask([user("Go.")], f"e{seed}", seed=seed, **options) for seed in range(12)]
    assert {len(choice.message.tool_calls) for choice in choices} == {1}
    assert {choice.message.tool_calls[0].function.name for choice in choices} == {"paint", "rest"}


async def test_with_tools_and_a_schema_a_reply_is_a_call_or_that_json(rig):
    options = {"tools": TOOLS, "response_format": held_to(PAINT | {"additionalProperties": False}), "temperature": 2}
    messages = [(await rig.ask([user("Go.")], f"e{seed}", seed=seed, **options)).message for seed in range(40)]
    assert 0 < sum(bool(message.tool_calls) for message in messages) < len(messages)
    assert all(message.tool_calls or is_paint(json.loads(message.content)) for message in messages)


async def test_a_reply_that_is_wholly_forced_or_cut_short_is_recorded_as_such(rig):
    assert (await rig.ask([user("Go.")], "a", response_format=held_to({"const": "yes"}))).message.content == '"yes"'
    cut = await rig.ask([user("Go.")], "b", tools=TOOLS, tool_choice=NAMED, max_tokens=3)
    assert (cut.finish_reason, len(rig.trace("b").calls[0].sampled_ids)) == ("length", 3)
    assert [sum(samples(rig.trace(name))[0].loss_mask) for name in "ab"] == [0, 0]


async def test_a_schema_that_no_grammar_can_hold_is_refused_by_its_keyword(rig):
    with pytest.raises(openai.BadRequestError, match=r"cannot follow.*uniqueItems"):
        await rig.ask([user("Go.")], response_format=held_to({"type": "array", "uniqueItems": True}))


@pytest.mark.parametrize(("template", "opening"), [("qwen3", "<think>\n"), ("qwen3_6", "")])
async def test_a_model_may_reason_before_its_constrained_reply(codec_for, template, opening, tmp_path):
    codec = codec_for(template)
    async with running(codec, tmp_path) as rig:
        rig.engine.follows_grammars = True
        rig.engine.script = [f"{opening}Two, I think.\n</think>\n\n2"]
        message = (await rig.ask([user("Go.")], response_format=held_to({"type": "integer"}))).message
    [(generation, sampled)] = rig.engine.seen
    matcher = Grammars(codec, codec.vocabulary).matcher(generation.grammar)
    for token in sampled[:-1]:
        matcher.advance(token)  # raises unless the grammar allows it
    assert (message.reasoning_content, message.content) == ("Two, I think.", "2")


@pytest.mark.parametrize("model_type", ["llama", "lfm2"])  # with shared prefixes, and without
async def test_forced_tokens_carry_no_loss_and_the_rest_train_on_the_samplers_distribution(
    codec_for, tiny_model, tmp_path, model_type
):
    codec = codec_for("smollm2")
    transformers.AutoTokenizer.from_pretrained(MODEL).save_pretrained(tmp_path)
    tiny_model(model_type, vocab_size=codec.vocabulary, num_hidden_layers=1).save_pretrained(tmp_path)
    config = load_config("smoke", [f"model.name={tmp_path}", "rollout.temperature=0.7", "train.micro_batch_tokens=200"])
    engine = EmbeddedEngine(load_model(str(tmp_path), "cpu", "float32"), 2048, codec=codec)

    async def converse(rig, name, seed):
        options = {"tools": TOOLS, "temperature": 0.7, "seed": seed}
        choice = NAMED if seed % 2 else "required"  # so one prefix is followed under two masks
        first = await rig.ask(history := [user("Go.")], name, tool_choice=choice, parallel_tool_calls=False, **options)
        result = {"role": "tool", "tool_call_id": first.message.tool_calls[0].id, "content": "Done."}
        await rig.ask([*history, first.message.to_dict(), result], name, max_tokens=3, **options)
        return rig.trace(name)

    async with running(codec, tmp_path / "traces", engine) as rig:
        traces = await asyncio.gather(*(converse(rig, f"e{seed}", seed) for seed in range(6)))
    await engine.close()

    rows = [TrainingSample(sample, seed - 2.5) for seed, trace in enumerate(traces) for sample in samples(trace)]
    assert len(rows) == 6
    for row in rows:
        [(start, end)] = [(span.start, span.end) for span in row.sample.constraints]
        taught = [row.sample.input_ids[at] for at in range(start, end) if row.sample.loss_mask[at]]
        assert 0 < len(taught) <= 5 < end - start and "tool_call" not in codec.decode(taught)

    policy = load_policy(config)
    update = EpisodeTrainer(config, policy, tmp_path).accumulate(Batch(rows, [], 100, 1, 0))
    assert update.logprob_gap < 1e-4

    # The same gradient by hand: the log-softmax among the tokens that the grammar allows, one sample at a time.
    plain = load_policy(config)
    grammars = Grammars(codec, codec.vocabulary)
    for row in rows:
        ids, [span] = row.sample.input_ids, row.sample.constraints
        logits = (plain(torch.tensor([ids])).logits[0, span.start - 1 :] / 0.7).unbind()
        matcher, loss = grammars.matcher(span.grammar), 0
        for at in range(span.start, len(ids)):
            allowed = torch.arange(codec.vocabulary)
            if at < span.end:
                bits = torch.frombuffer(bytearray(matcher.mask()), dtype=torch.uint8)
                allowed = allowed[bits[allowed // 8] >> allowed % 8 & 1 == 1]
                if at < span.end - 1:
                    matcher.advance(ids[at])
            if at < span.end or row.sample.loss_mask[at]:
                own = logits[at - span.start]
                loss -= row.advantage * (own[ids[at]] - own[allowed].logsumexp(0)) / 100
        loss.backward()
    ours, theirs = (torch.cat([p.grad.flatten() for p in m.parameters() if p.requires_grad]) for m in (policy, plain))
    assert theirs.norm() > 0.01
    torch.testing.assert_close(ours, theirs, atol=1e-5, rtol=1e-3)
