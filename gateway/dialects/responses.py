"""OpenAI Responses.

There is no WebSocket transport, and no route to retrieve, cancel or compact a response.
"""

from typing import Any, Literal

from msgspec import Struct

from rolltap.gateway.dialects.base import Dialect, Exchange, Route
from rolltap.gateway.dialects.openai_shared import (
    Count,
    SamplingBody,
    ToolChoice,
    allowed_tools,
    error_body,
    invalid,
    named_tool,
    plain_choice,
    refuse_unsupported,
    response_schema,
    results_first,
)
from rolltap.gateway.dialects.options import template_options
from rolltap.gateway.dialects.responses_input import Item, read_items
from rolltap.gateway.dialects.responses_output import ResponsesExchange, previous_response
from rolltap.gateway.dialects.responses_tools import Toolbox, WireTool, flat_name
from rolltap.gateway.json_body import read_json, typed, unread
from rolltap.gateway.types import Effort, Request, RequestError
from rolltap.traces.types import Message

# Without what these name, the reply would answer another question than the client's.
_REFUSED = {
    "conversation": "stored conversations are not supported. Use previous_response_id, or send the whole input",
    "prompt": "stored prompts are not supported. Send instructions",
    "background": "background responses are not supported",
}
_LOGPROBS = "message.output_text.logprobs"


class _Format(Struct):
    type: Literal["text", "json_object", "json_schema"]
    name: str | None = None
    schema: dict[str, Any] | None = None
    strict: bool | None = None


class _Text(Struct):
    format: _Format | None = None


class _Choice(Struct):
    type: str
    name: str | None = None
    namespace: str | None = None
    mode: Literal["auto", "required"] = "auto"  # this and the next are for "allowed_tools"
    tools: "list[_Choice]" = []


class _Reasoning(Struct):
    effort: Effort | None = None


class _Body(SamplingBody):
    input: str | list[Item] | None = None
    instructions: str | None = None
    previous_response_id: str | None = None
    model: str | None = None
    tools: list[WireTool] | None = None
    tool_choice: Literal["none", "auto", "required"] | _Choice | None = None
    parallel_tool_calls: bool | None = None
    text: _Text | None = None
    stream: bool | None = None
    include: list[str] | None = None
    reasoning: _Reasoning | None = None
    max_output_tokens: Count | None = None
    chat_template_kwargs: dict[str, Any] | None = None


class ResponsesDialect(Dialect):
    paths = ("/v1/responses",)
    count_paths = ("/v1/responses/input_tokens",)

    def parse(self, body: bytes, route: Route) -> Exchange:
        raw = read_json(body)
        wire = typed(raw, _Body)
        for name, problem in _REFUSED.items():
            if raw.get(name):
                raise invalid(name, problem)
        refuse_unsupported(raw)
        ignored = set(unread(raw, wire))
        included = set(wire.include or ())
        if included - {_LOGPROBS}:
            ignored.add("include")
        effort = wire.reasoning.effort if wire.reasoning else None
        if wire.parallel_tool_calls is False:
            ignored.add("parallel_tool_calls")
        items = [Item(role="user", content=wire.input)] if isinstance(wire.input, str) else wire.input or []
        messages = [Message("system", wire.instructions)] if wire.instructions else []
        earlier = wire.previous_response_id
        messages += results_first(read_items(items, ignored), after_calls=bool(earlier))
        if not messages and not earlier:
            raise invalid("input", "one of input, instructions and previous_response_id must hold a message")
        toolbox = _toolbox(wire, items, ignored)
        choice = _tool_choice(wire.tool_choice, toolbox, ignored)
        form = wire.text and wire.text.format
        request = Request(
            messages=tuple(messages),
            previous=previous_response(earlier, bool(wire.instructions)) if earlier else None,
            tools=tuple(toolbox.tools),
            tool_choice=choice.mode,
            required_tool=choice.required,
            allowed_tools=choice.allowed,
            single_call=wire.parallel_tool_calls is False,
            response_schema=response_schema(form.type, form.schema) if form else None,
            schema_name=form.name if form else None,
            schema_strict=form.strict if form else None,
            sampling=wire.sampling(wire.max_output_tokens),
            logprobs_field="include" if _LOGPROBS in included else None,
            stream=bool(wire.stream),
            model=wire.model or "",
            dialect="responses",
            template_options=template_options(wire.chat_template_kwargs, effort=effort),
            ignored=tuple(sorted(ignored)),
        )
        return ResponsesExchange(request, toolbox, _echo(raw, route.model))

    def error(self, error: RequestError) -> bytes:
        return error_body(error, "input")


def _toolbox(wire: _Body, items: list[Item], ignored: set[str]) -> Toolbox:
    toolbox = Toolbox(ignored)
    toolbox.add(wire.tools or (), "tools")
    for index, item in enumerate(items):
        if item.type == "additional_tools":
            toolbox.add(item.tools or (), f"input[{index}].tools")
    return toolbox


def _tool_choice(
    choice: Literal["none", "auto", "required"] | _Choice | None, toolbox: Toolbox, ignored: set[str]
) -> ToolChoice:
    if not isinstance(choice, _Choice):
        return plain_choice(choice, toolbox.tools)
    if choice.type == "allowed_tools":
        return allowed_tools(choice.mode, [_chosen_name(tool) for tool in choice.tools], toolbox.tools, ignored)
    return named_tool(_chosen_name(choice), toolbox.tools)


def _chosen_name(tool: _Choice) -> str:
    if tool.type not in ("function", "custom"):
        raise invalid("tool_choice", f"only function and custom tools can be chosen, not {tool.type!r}")
    return flat_name(tool.name or "", tool.namespace)


def _echo(raw: dict[str, Any], model: str) -> dict[str, Any]:
    """A response repeats its request's settings."""
    defaults = {"model": model, "tools": [], "tool_choice": "auto", "parallel_tool_calls": True, "metadata": {}}
    defaults |= {"text": {"format": {"type": "text"}}}
    defaults |= dict.fromkeys(("instructions", "previous_response_id", "temperature", "top_p", "max_output_tokens"))
    return {name: default if raw.get(name) is None else raw[name] for name, default in defaults.items()}
