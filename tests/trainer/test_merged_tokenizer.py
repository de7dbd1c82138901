"""A merged model's tokenizer in plain transformers, against the gateway that trained it."""

import json
from dataclasses import replace

import pytest
import transformers

from rolltap.gateway.dialects.base import Route
from rolltap.gateway.dialects.chat import ChatDialect
from rolltap.gateway.tokens.codec import Codec
from rolltap.gateway.tokens.model_files import read_model_files
from rolltap.gateway.tokens.parser import ReplyParser
from rolltap.gateway.types import reply_of
from rolltap.trainer.export.tokenizer import disagreement, write_tokenizer
from scripted import assistant, files_with_template, tool, user
from templates import ARGUMENTS, FORECAST, ROUND_TRIP, Template, calling, published

TOOLS = [
    tool("run", command="string", times="integer"),
    {"function": {"strict": True, "name": "größe"}, "type": "function"},
]
JSON_CALL = '<tool_call>\n{"name": "run", "arguments": {"command": "7", "times": 7}}\n</tool_call>'
XML_CALL = (
    "<tool_call>\n<function=run>\n<parameter=command>\n  7\n\n</parameter>\n"
    "<parameter=times>\n7\n</parameter>\n</function>\n</tool_call>"
)
LLAMA_CALL = '{"name": "run", "parameters": {"command": "ls", "times": 7}}'
CALLING = {
    "smollm2": [JSON_CALL, f"Two.\n{JSON_CALL}\n{JSON_CALL}\nDone."],
    "llama3": [JSON_CALL],
    "qwen2_5": [JSON_CALL],
    "qwen3": [f"<think>\nHm.\n</think>\n\nSo:\n{JSON_CALL}"],
    "qwen3_coder": [f"{XML_CALL}\n{XML_CALL}"],
    "qwen3_5_think": [f"Hm.\n</think>\n\n{XML_CALL}"],
    "llama3_1": [LLAMA_CALL, f"<|python_tag|>{LLAMA_CALL}"],
}


def system(text, role="system"):
    return {"role": role, "content": text}


def used(text, *calls):
    made = [{"id": name, "type": "function", "function": {"name": name, "arguments": given}} for name, given in calls]
    results = [{"role": "tool", "tool_call_id": name, "content": f"  1234 <{name}>\n"} for name, _ in calls]
    return [assistant(text) | {"tool_calls": made}, *results]


def conversations(family):
    run, parts = ("run", {"command": "ls 'é' <a>"}), [{"type": "text", "text": text} for text in ("One", "", "two")]
    yield [user("List 2024.")]
    yield [system("Be brief."), user("List."), *used(None, run)]
    yield [system("A", "developer"), system("B"), user(parts), assistant(parts), system("C"), user("More.")]
    yield [user("Hi"), assistant("Yes?") | {"tool_calls": [], "reasoning_content": "Hm."}, user("")]
    yield [user("Hi"), assistant("<think>\nHm.\n</think>\n\nYes?"), user("No.")]
    if family != "llama3":  # its template takes one call at a time
        yield [user("Both."), *used("Now.", run, ("größe", {})), assistant("Done."), user("Again."), *used("", run)]
    if family == "fallback":
        yield [user("List."), *used("", ("run", '{"command":"ls"}'))]


def request(messages, tools):
    body = json.dumps({"messages": messages, "tools": tools}).encode()
    return ChatDialect().parse(body, Route("", {}, {}, "")).request


@pytest.mark.parametrize("template", CALLING)
def test_transformers_writes_prompts_and_reads_replies_as_the_gateway_does(codec_for, template, tmp_path):
    write_tokenizer(tmp_path, files := files_with_template(template), codec := codec_for(template))
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)

    def prompt(messages, tools=TOOLS):
        return tokenizer.apply_chat_template(messages, tools=tools, add_generation_prompt=True)["input_ids"]

    for messages in conversations(codec.family.name):
        for tools in (TOOLS, None):
            ours, theirs = codec.render(request(messages, tools)), prompt(messages, tools)
            assert codec.decode(theirs) == codec.decode(ours) and theirs == ours
    served = read_model_files(str(tmp_path))
    assert (served.template, served.tokenizer, Codec(served).family) == (files.template, files.tokenizer, codec.family)

    end, asked = min(codec.stop_ids), prompt([user("Go.")])
    assert prompt([user(f"Go.{codec.decode([end])}")]).count(end) == asked.count(end)
    for text in [*CALLING[template], f" Say {LLAMA_CALL} "]:
        opening = "reasoning" if codec.opens_reasoning(asked) else "answer"
        parser = ReplyParser(codec.markup(with_calls=True), request([user("")], TOOLS).tools, opening)
        expected = reply_of(parser.finish(text))
        assert bool(expected.tool_calls) == (text in CALLING[template])
        ids = [*codec.tokenizer.encode(text, add_special_tokens=False).ids, end]
        read = tokenizer.parse_response(ids, prefix=asked, tools=TOOLS)
        assert (read["content"], read.get("reasoning_content", "")) == (expected.content, expected.reasoning)
        assert [call["function"] for call in read.get("tool_calls", [])] == [
            {"name": call.name, "arguments": json.loads(call.arguments)} for call in expected.tool_calls
        ]


def test_a_forced_family_goes_with_the_model_and_ids_that_transformers_cannot_match_are_told(tmp_path):
    write_tokenizer(tmp_path, files := files_with_template("qwen3"), trained := Codec(files, "fallback"))
    assert Codec(read_model_files(str(tmp_path))).template_hash == trained.template_hash
    assert disagreement(tmp_path, trained) is None
    assert "transformers gives" in disagreement(tmp_path, Codec(files))


@pytest.mark.parametrize("name", [*ROUND_TRIP, "deepseekv3_v3", "lfm2_v3", "phi4_mini", "olmo3_think", "gemma4"])
def test_every_family_calls_tools_in_the_same_way_in_transformers(name, tmp_path):
    if name not in published():
        pytest.skip("`make build/templates` fetches it")
    template = Template(name)
    write_tokenizer(tmp_path, files := template.files(), codec := Codec(files))
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    call_id = "functions.forecast:0" if "Kimi-K2" in name else "abcdefghi"
    call, result = calling("forecast", ARGUMENTS, call_id), {"role": "tool", "tool_call_id": call_id, "content": "Sun"}
    for messages in ([user("Go."), call | {"reasoning_content": "Hm."}, result], [user("Go.")]):
        asked = tokenizer.apply_chat_template(messages, tools=FORECAST, add_generation_prompt=True)["input_ids"]
        assert codec.decode(asked) == codec.decode(codec.render(request(messages, FORECAST)))
    if name == "MiniMax-M3":  # transformers cannot read nested elements
        assert not tokenizer.response_template
        return
    arguments = ARGUMENTS | {"note": "größer <b>, x"}
    replies = [calling("forecast", arguments, call_id), assistant("Sunny.")]
    if codec.format.writes_calls and codec.format.writes_several:
        replies.append(replies[0] | {"tool_calls": replies[0]["tool_calls"] * 2})
    for reply in replies:
        said = template.said([user("Go.")], reply, "Hm.", [result] * len(reply.get("tool_calls", [])))
        read = tokenizer.parse_response(codec.tokenizer.encode(said).ids, prefix=asked, tools=FORECAST)
        assert read["content"].strip() == reply["content"]
        assert read.get("reasoning_content", "") == ("Hm." if "Hm." in said else "")
        assert [own["function"] for own in read.get("tool_calls", [])] == [
            own["function"] for own in reply.get("tool_calls", [])
        ]


def test_a_template_that_takes_no_system_message_can_be_checked(tmp_path):
    files = files_with_template("smollm2")
    strict = "{% if messages[0].role == 'system' %}{{ raise_exception('no') }}{% endif %}" + files.template
    write_tokenizer(tmp_path, files := replace(files, template=strict), codec := Codec(files))
    assert disagreement(tmp_path, codec) is None
