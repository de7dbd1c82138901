"""The request of Anthropic's Messages API."""

import json
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from rolltap.gateway.dialects.options import TopK, require_offered, template_options, top_k_or_none
from rolltap.gateway.dialects.turns import Piece, answered, joined
from rolltap.gateway.json_body import as_json, read_json, typed, unread
from rolltap.gateway.types import Effort, Request, RequestError
from rolltap.traces.types import Image, Message, Sampling, Tool, ToolCall

SIGNATURE = "cm9sbHRhcA=="  # clients drop a thinking block that has none. The trace, not this, vouches for the text

# Tools that the client runs, but whose definitions only Claude knows. Without them the agent could not act at all.
_BUILT_IN_CLIENT_TOOLS = ("bash_", "browser_", "computer_", "memory_", "text_editor_")


class _Text(Struct, tag="text"):
    text: str


class _Source(Struct):
    type: str
    media_type: str | None = None
    data: str | None = None
    url: str | None = None
    content: "str | list[_Text | _Image] | None" = None


class _Image(Struct, tag="image"):
    source: _Source


class _Document(Struct, tag="document"):
    source: _Source
    title: str | None = None
    context: str | None = None


class _SearchResult(Struct, tag="search_result"):
    title: str
    source: str
    content: list[_Text]


class _ToolReference(Struct, tag="tool_reference"):
    tool_name: str


_Shown = _Text | _Image | _Document | _SearchResult | _ToolReference


class _ToolResult(Struct, tag="tool_result"):
    tool_use_id: str
    content: str | list[_Shown] | None = None
    is_error: bool | None = None


class _ToolUse(Struct, tag="tool_use"):
    id: str
    name: str
    input: dict[str, Any]


class _Thinking(Struct, tag="thinking"):
    thinking: str
    signature: str | None = None


class _RedactedThinking(Struct, tag="redacted_thinking"):
    data: str


class _User(Struct, tag="user", tag_field="role"):
    content: str | list[_Shown | _ToolResult]


class _Assistant(Struct, tag="assistant", tag_field="role"):
    content: str | list[_Text | _Thinking | _RedactedThinking | _ToolUse]


class _TurnConfig(Struct):
    effort: Effort | None = None


class _System(Struct, tag="system", tag_field="role"):
    content: str | list[_Text] | None = None  # it may carry nothing but settings
    output_config: _TurnConfig | None = None


class _Tool(Struct):
    type: str | None = None
    name: str | None = None
    description: str | None = None
    input_schema: dict[str, Any] | None = None


class _ToolChoice(Struct):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class _Kind(Struct):
    type: str


class _Format(Struct):
    type: Literal["json_schema"]
    schema: dict[str, Any]


class _OutputConfig(Struct):
    format: _Format | None = None
    effort: Effort | None = None


class _Body(Struct):
    messages: Annotated[list[_User | _Assistant | _System], Meta(min_length=1)]
    model: str | None = None
    system: str | list[_Text] | None = None
    tools: list[_Tool] | None = None
    tool_choice: _ToolChoice | None = None
    thinking: _Kind | None = None
    thread: _Kind | None = None
    output_config: _OutputConfig | None = None
    output_format: _Format | None = None  # the beta's name for output_config.format
    max_tokens: Annotated[int, Meta(ge=1, le=2**63 - 1)] | None = None
    stop_sequences: Annotated[list[str], Meta(max_length=32)] | None = None
    stream: bool | None = None
    temperature: Annotated[float, Meta(ge=0, le=1)] | None = None
    top_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    top_k: TopK | None = None


def read_request(body: bytes, counting: bool) -> Request:
    raw = read_json(body)
    wire = typed(raw, _Body)
    if wire.max_tokens is None and not counting:
        raise RequestError("invalid", "max_tokens: Field required", "max_tokens")
    if wire.thread:
        raise RequestError("invalid", "thread is not supported: send the whole history in `messages`", "thread")
    ignored = set(unread(raw, wire))
    messages = _messages(wire, ignored)
    tools = tuple(_tools(wire.tools or (), ignored))
    choice, required_tool = _tool_choice(wire.tool_choice, tools)
    single_call = bool(wire.tool_choice and wire.tool_choice.disable_parallel_tool_use)
    if single_call:
        ignored.add("tool_choice.disable_parallel_tool_use")
    output = (wire.output_config and wire.output_config.format) or wire.output_format
    thinking = wire.thinking.type != "disabled" if wire.thinking else None
    return Request(
        messages=messages,
        tools=tools,
        tool_choice=choice,
        required_tool=required_tool,
        single_call=single_call,
        response_schema=as_json(output.schema) if output else None,
        sampling=Sampling(
            temperature=wire.temperature,
            top_p=wire.top_p,
            top_k=top_k_or_none(wire.top_k),
            max_tokens=wire.max_tokens,
            stop=tuple(filter(None, wire.stop_sequences or ())),
        ),
        stream=bool(wire.stream) and not counting,
        model=wire.model or "",
        dialect="anthropic",
        template_options=template_options(thinking=thinking, effort=_effort(wire)),
        ignored=tuple(sorted(ignored)),
    )


def _effort(wire: _Body) -> Effort | None:
    """A system message may change the effort in the middle of a conversation. The last one holds."""
    for message in reversed(wire.messages):
        if isinstance(message, _System) and message.output_config and message.output_config.effort:
            return message.output_config.effort
    return wire.output_config.effort if wire.output_config else None


def _messages(wire: _Body, ignored: set[str]) -> tuple[Message, ...]:
    """Turns of one role in a row are one turn, as they are to Anthropic."""
    messages = [joined("system", _pieces(wire.system))] if wire.system else []
    for role, turns in groupby(wire.messages, type):
        blocks = [block for turn in turns for block in _blocks(turn.content)]
        if role is _Assistant:
            messages.append(_reply(blocks, ignored))
        elif role is _User:
            results = [_result(block) for block in blocks if isinstance(block, _ToolResult)]
            messages += answered(messages, results)
            if len(results) < len(blocks) or not results:
                messages.append(joined("user", _pieces([b for b in blocks if not isinstance(b, _ToolResult)])))
        elif blocks:
            messages.append(joined("system", _pieces(blocks)))
    if not messages:
        raise RequestError("invalid", "messages: at least one message with content is required", "messages")
    if messages[-1].role == "assistant":  # the model sees it as a finished turn, and does not continue it
        ignored.add("messages.prefill")
    return tuple(messages)


def _blocks(content: str | Sequence[Struct] | None) -> Sequence[Struct]:
    return [_Text(content)] if isinstance(content, str) else content or ()


def _reply(blocks: Sequence[Struct], ignored: set[str]) -> Message:
    text = []
    reasoning = []
    calls = []
    for block in blocks:
        if isinstance(block, _Text):
            text.append(block.text)
        elif isinstance(block, _ToolUse):
            calls.append(ToolCall(block.id, block.name, json.dumps(block.input, ensure_ascii=False)))
        elif isinstance(block, _Thinking):
            reasoning.append(block.thinking)
            if block.signature and block.signature != SIGNATURE:
                ignored.add("messages.content.signature")
        else:
            ignored.add("messages.content.redacted_thinking")
    return Message("assistant", "".join(text), "".join(reasoning), tuple(calls))


def _result(block: _ToolResult) -> Message:
    """Chat templates have no flag for a failed call, so the text says it."""
    pieces = _pieces(block.content)
    return joined("tool", ["Error:", *pieces] if block.is_error else pieces, block.tool_use_id)


def _pieces(content: str | Sequence[Struct] | None) -> Iterator[Piece]:
    for block in _blocks(content):
        match block:
            case _Text(text) | _ToolReference(text):
                yield text
            case _Image(_Source("base64", str(media_type), str(data))):
                yield Image(f"data:{media_type};base64,{data}")
            case _Image(_Source("url", url=str(url))):
                yield Image(url)
            case _Document(_Source("text" | "content") as source, title, context):
                yield from filter(None, (title, context, source.data))
                yield from _pieces(source.content)
            case _SearchResult(title, address, texts):
                yield from (title, address, *_pieces(texts))
            case _Image(source):
                raise RequestError(
                    "invalid", f"an image needs base64 data or a URL, and this {source.type!r} one has none"
                )
            case _Document(source):
                raise RequestError(
                    "invalid", f"only text documents are supported, not one with a {source.type!r} source"
                )


def _tools(tools: Sequence[_Tool], ignored: set[str]) -> Iterator[Tool]:
    for index, tool in enumerate(tools):
        if tool.type in (None, "custom"):
            if not tool.name:
                raise RequestError("invalid", f"tools[{index}].name: Field required", f"tools[{index}].name")
            yield Tool(tool.name, tool.description, as_json(tool.input_schema))
        elif str(tool.type).startswith(_BUILT_IN_CLIENT_TOOLS):
            reason = f"the built-in tool {tool.type!r} is not supported: declare it with an input_schema and no type"
            raise RequestError("invalid", f"tools[{index}]: {reason}", f"tools[{index}]")
        else:  # one that Anthropic's servers would run
            ignored.add(f"tools.{tool.type}")


def _tool_choice(
    choice: _ToolChoice | None, tools: Sequence[Tool]
) -> tuple[Literal["auto", "none", "required"], str | None]:
    if choice is None or choice.type == "auto":
        return "auto", None
    if choice.type == "none":
        return "none", None
    if choice.type == "any":
        if not tools:
            raise RequestError("invalid", "tool_choice: the request has no tool that the model can call", "tool_choice")
        return "required", None
    if not choice.name:
        raise RequestError("invalid", "tool_choice.name: Field required", "tool_choice.name")
    require_offered([choice.name], tools, "tool_choice")  # the model is offered none of Anthropic's server tools
    return "required", choice.name
