"""The Responses API's input items, as messages."""

from collections.abc import Sequence
from typing import Any, Literal

from msgspec import Struct
from msgspec.structs import replace

from rolltap.gateway.dialects.openai_shared import content_of, invalid
from rolltap.gateway.dialects.responses_tools import WireTool, flat_name, free_form_arguments, own_call_id
from rolltap.gateway.json_body import as_json
from rolltap.traces.types import Image, Message, Role, ToolCall

# Work that OpenAI did itself in a history that began there. What came of it is in the messages that follow.
_HOSTED = ("web_search_call", "file_search_call", "code_interpreter_call", "mcp_call", "mcp_list_tools")


class _Part(Struct):
    type: str
    text: str | None = None
    refusal: str | None = None
    image_url: str | None = None
    detail: str | None = None


class Item(Struct):
    """The fields of every type of item. They are not a tagged union, because a message may leave out its type."""

    type: str | None = None
    id: str | None = None
    status: str | None = None
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: str | list[_Part] | None = None
    summary: list[_Part] | None = None
    call_id: str | None = None
    name: str | None = None
    namespace: str | None = None
    arguments: str | dict[str, Any] | None = None
    input: str | None = None
    output: str | list[_Part] | None = None
    tools: list[WireTool] | None = None


def read_items(items: Sequence[Item], ignored: set[str]) -> list[Message]:
    """Turn items into messages. A reply's reasoning, text and calls are separate items, and become one message."""
    messages: list[Message] = []
    reasoning = ""  # waits for the text or call that it led to
    for index, item in enumerate(items):
        place = f"input[{index}]"
        if item.type == "reasoning":
            reasoning += _content(item.content or item.summary or "", "assistant", f"{place}.content")[0]
        elif item.type in (*_HOSTED, "configuration_update"):
            ignored.add(f"input.{item.type}")
        elif item.type != "additional_tools":
            message = _message(item, place)
            if message.role == "assistant":
                _add_to_reply(messages, replace(message, reasoning=reasoning))
            else:
                messages.append(message)
                if reasoning:  # all that the client kept of a reply that failed
                    ignored.add("input.reasoning")
            reasoning = ""
    if reasoning:
        ignored.add("input.reasoning")
    return messages


def _add_to_reply(messages: list[Message], piece: Message) -> None:
    """Join a piece to the last reply. A second text starts another reply, unless a tool call is waiting."""
    last = messages[-1] if messages else None
    if last and last.role == "assistant" and (last.tool_calls or (piece.tool_calls and not piece.reasoning)):
        messages[-1] = Message(
            "assistant",
            content=last.content + piece.content,
            reasoning=last.reasoning + piece.reasoning,
            tool_calls=last.tool_calls + piece.tool_calls,
        )
    else:
        messages.append(piece)


def _message(item: Item, place: str) -> Message:
    call_id = item.call_id or ""
    match item.type or ("item_reference" if item.id and not item.role else "message"):
        case "message":
            if item.role is None or item.content is None:
                raise invalid(f"{place}.{'content' if item.role else 'role'}", "a message needs a role and content")
            role: Role = "system" if item.role == "developer" else item.role
            text, images = _content(item.content, role, f"{place}.content")
            return Message(role, text, name=item.name, images=images)
        case "agent_message":  # Codex's, from one of its agents to another
            text, images = _content(item.content or "", "user", f"{place}.content")
            return Message("user", text, images=images)
        case "function_call" | "custom_tool_call" as kind:
            if not item.name:
                raise invalid(f"{place}.name", f"a {kind} needs a name")
            free_form = kind == "custom_tool_call"
            arguments = free_form_arguments(call_id, item.input or "") if free_form else as_json(item.arguments)
            call = ToolCall(own_call_id(call_id), flat_name(item.name, item.namespace), arguments or "")
            return Message("assistant", tool_calls=(call,))
        case "function_call_output" | "custom_tool_call_output" as kind:
            if item.output is None:
                raise invalid(f"{place}.output", f"a {kind} needs its output")
            text, images = _content(item.output, "tool", f"{place}.output")
            return Message("tool", text, tool_call_id=own_call_id(call_id) or None, images=images)
        case "item_reference":
            raise invalid(place, "an item_reference is not supported. Send the item itself, as with store=false")
        case kind:
            raise invalid(place, f"items of type {kind!r} are not supported")


def _content(content: str | list[_Part], role: Role, place: str) -> tuple[str, tuple[Image, ...]]:
    if isinstance(content, str):
        return content, ()
    return content_of([_part(part, role, f"{place}[{index}]") for index, part in enumerate(content)], role)


def _part(part: _Part, role: Role, place: str) -> str | Image:
    if part.type == "input_image" and part.image_url and role != "assistant":
        return Image(part.image_url, detail=part.detail)
    if part.type in ("input_text", "output_text", "reasoning_text", "summary_text", "text") and part.text is not None:
        return part.text
    if part.type == "refusal" and part.refusal is not None:
        return part.refusal
    raise invalid(place, f"only parts with text, or an input's image_url, are supported, not this {part.type!r}")
