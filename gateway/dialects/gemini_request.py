"""The request of Gemini's generateContent and countTokens."""

import json
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Annotated, Any, Literal, get_args

from msgspec import Meta, Struct, field

from rolltap.gateway.dialects.gemini_schema import canonical, json_schema
from rolltap.gateway.dialects.options import Penalty, require_offered, template_options, top_k_or_none
from rolltap.gateway.dialects.turns import Piece, answered, joined
from rolltap.gateway.json_body import as_json, read_json, typed, unread
from rolltap.gateway.types import Effort, Request, RequestError
from rolltap.traces.types import Image, Message, Sampling, Tool, ToolCall

_ANY_JSON = {"anyOf": [{"type": "object"}, {"type": "array"}]}
_URL_SAFE = str.maketrans("-_", "+/")

_Name = Annotated[str, Meta(min_length=1)]


class _Wire(Struct, rename="camel"):
    pass


class _Blob(_Wire):
    mime_type: str
    data: str


class _File(_Wire):
    file_uri: str
    mime_type: str = ""


class _FunctionCall(_Wire):
    name: _Name
    args: dict[str, Any] = {}
    id: str = ""


class _FunctionResponse(_Wire):
    name: _Name
    response: dict[str, Any] = {}
    id: str = ""
    parts: "list[_Part]" = []


class _Part(_Wire):
    text: str = ""
    thought: bool = False
    inline_data: _Blob | None = None
    file_data: _File | None = None
    function_call: _FunctionCall | None = None
    function_response: _FunctionResponse | None = None


class _Content(_Wire):
    role: Literal["", "user", "model", "system", "function", "tool"] = ""
    parts: list[_Part] = []


class _Function(_Wire):
    name: _Name
    description: str | None = None
    parameters: dict[str, Any] | None = None
    parameters_json_schema: dict[str, Any] | None = None


class _Tool(_Wire):
    function_declarations: list[_Function] = []


class _Calling(_Wire):
    mode: str = "AUTO"
    allowed_function_names: list[str] = []


class _ToolConfig(_Wire):
    function_calling_config: _Calling = field(default_factory=_Calling)


class _Thinking(_Wire):
    include_thoughts: bool = False
    thinking_budget: Annotated[int, Meta(ge=-1)] | None = None
    thinking_level: str | None = None


class _Generation(_Wire):
    candidate_count: Annotated[int, Meta(ge=1, le=128)] = 1
    max_output_tokens: Annotated[int, Meta(ge=1, le=2**63 - 1)] | None = None
    temperature: Annotated[float, Meta(ge=0, le=2)] | None = None
    top_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    top_k: Annotated[float, Meta(ge=-1, le=2**31 - 1, multiple_of=1)] = 0  # the Python SDK sends 40 as 40.0
    frequency_penalty: Penalty | None = None
    presence_penalty: Penalty | None = None
    response_logprobs: bool = False
    logprobs: int = 0  # how many alternatives to list beside each token
    response_modalities: list[str] = []
    response_format: Any = None
    seed: Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)] | None = None
    stop_sequences: Annotated[list[str], Meta(max_length=32)] = []
    response_mime_type: str | None = None
    response_schema: dict[str, Any] | None = None
    response_json_schema: dict[str, Any] | None = None
    thinking_config: _Thinking = field(default_factory=_Thinking)


class _Body(_Wire):
    contents: Annotated[list[_Content], Meta(min_length=1)]
    system_instruction: _Content | None = None
    tools: list[_Tool] = []
    tool_config: _ToolConfig = field(default_factory=_ToolConfig)
    generation_config: _Generation = field(default_factory=_Generation)
    cached_content: str = ""


def read_request(body: bytes, model: str, method: str) -> tuple[Request, bool]:
    """Read a request. Returns it, and whether the client wants to see the model's thoughts."""
    raw = canonical(read_json(body))
    if method == "countTokens" and isinstance(raw, dict):
        raw = raw.get("generateContentRequest", raw)
    wire = typed(raw, _Body)
    if wire.cached_content:
        raise RequestError("invalid", "cachedContent is not supported: send the whole history", "cachedContent")
    ignored = set(unread(raw, wire))
    # `unread` passes over an empty object, which is how a client asks for one of Google's own tools.
    ignored |= {f"tools.{name}" for tool in raw.get("tools", ()) for name in tool if name != "functionDeclarations"}
    config = wire.generation_config
    _refuse_unsupported(config)
    effort = _effort(config.thinking_config)
    tools = tuple(
        Tool(function.name, function.description, _schema(function.parameters, function.parameters_json_schema))
        for tool in wire.tools
        for function in tool.function_declarations
    )
    choice, required_tool = _tool_choice(wire.tool_config.function_calling_config, tools, ignored)
    request = Request(
        messages=_messages(wire, ignored),
        tools=tools,
        tool_choice=choice,
        required_tool=required_tool,
        allowed_tools=tuple(wire.tool_config.function_calling_config.allowed_function_names),
        response_schema=_response_schema(config),
        sampling=Sampling(
            temperature=config.temperature,
            top_p=config.top_p,
            top_k=top_k_or_none(int(config.top_k)),
            frequency_penalty=config.frequency_penalty or None,
            presence_penalty=config.presence_penalty or None,
            max_tokens=config.max_output_tokens,
            seed=config.seed,
            stop=tuple(filter(None, config.stop_sequences)),
        ),
        logprobs_field="generationConfig.responseLogprobs" if config.response_logprobs else None,
        n=config.candidate_count,
        stream=method == "streamGenerateContent",
        model=model,
        dialect="gemini",
        template_options=template_options(thinking=_thinks(config.thinking_config, effort, ignored), effort=effort),
        ignored=tuple(sorted(ignored)),
    )
    return request, config.thinking_config.include_thoughts


def _invalid(field: str, problem: str) -> RequestError:
    return RequestError("invalid", f"{field}: {problem}", field)


def _refuse_unsupported(config: _Generation) -> None:
    if config.logprobs:
        raise _invalid("generationConfig.logprobs", "alternatives are not supported. Send responseLogprobs alone")
    if any(modality.upper() != "TEXT" for modality in config.response_modalities):
        raise _invalid("generationConfig.responseModalities", "only TEXT is supported")
    if config.response_mime_type not in (None, "text/plain", "application/json"):
        raise _invalid("generationConfig.responseMimeType", "only text/plain and application/json are supported")
    if config.response_format:
        raise _invalid("generationConfig.responseFormat", "this field is not supported. Send responseJsonSchema")


def _messages(wire: _Body, ignored: set[str]) -> tuple[Message, ...]:
    """Read contents of one role in a row as one turn: after a stream, clients send each chunk back as a content."""
    messages = []
    if wire.system_instruction and wire.system_instruction.parts:
        messages.append(joined("system", _pieces(wire.system_instruction.parts)))
    for role, contents in groupby(wire.contents, lambda c: c.role if c.role in ("model", "system") else "user"):
        parts = [part for content in contents for part in content.parts]
        if role == "model":
            messages.append(_reply(parts, len(messages)))
        elif role == "system":
            messages.append(joined("system", _pieces(parts)))
        else:
            responses = [part.function_response for part in parts if part.function_response]
            messages += answered(messages, _results(responses, messages[-1].tool_calls if messages else ()))
            said = joined("user", _pieces(parts, beside_results=True))
            if said.content or said.images or not responses:
                messages.append(said)
    if messages[-1].role == "assistant":  # the model sees it as a finished turn, and does not continue it
        ignored.add("contents.prefill")
    return tuple(messages)


def _reply(parts: Sequence[_Part], place: int) -> Message:
    if any(part.inline_data or part.file_data or part.function_response for part in parts):
        raise RequestError("invalid", "a model turn cannot hold inlineData, fileData or a functionResponse", "contents")
    calls = [part.function_call for part in parts if part.function_call]
    return Message(
        "assistant",
        content="".join(part.text for part in parts if not part.thought),
        reasoning="".join(part.text for part in parts if part.thought),
        tool_calls=tuple(
            # Ids are optional here, but hosted models pair results with calls by them.
            ToolCall(call.id or f"call_{place}_{index}", call.name, json.dumps(call.args, ensure_ascii=False))
            for index, call in enumerate(calls)
        ),
    )


def _results(responses: Sequence[_FunctionResponse], calls: Sequence[ToolCall]) -> list[Message]:
    """Pair results with calls. One without an id answers the first call of its name that no other does."""
    known = {call.id for call in calls}
    named = {response.id for response in responses}
    waiting: dict[str, list[str]] = {}
    for call in reversed(calls):
        if call.id not in named:
            waiting.setdefault(call.name, []).append(call.id)
    results = []
    for response in responses:
        ids = None if response.id in known else waiting.get(response.name)
        output = response.response.get("output")  # the API's key for plain results, which JSON would only escape
        if not isinstance(output, str) or len(response.response) > 1:
            output = json.dumps(response.response, ensure_ascii=False)
        call_id = ids.pop() if ids else response.id or None
        results.append(joined("tool", [output, *_pieces(response.parts)], call_id, response.name))
    return results


def _pieces(parts: Sequence[_Part], beside_results: bool = False) -> Iterator[Piece]:
    for part in parts:
        if part.function_call:
            raise RequestError("invalid", "a functionCall belongs in a model turn", "contents")
        if part.function_response and not beside_results:
            raise RequestError("invalid", "a functionResponse belongs in a user turn", "contents")
        yield part.text
        if blob := part.inline_data:
            if not blob.mime_type.startswith("image/"):
                raise RequestError("invalid", f"inlineData must be an image, not {blob.mime_type!r}", "contents")
            yield Image(f"data:{blob.mime_type};base64,{blob.data.translate(_URL_SAFE)}")  # the SDK's alphabet
        if file := part.file_data:
            if not file.mime_type.startswith("image/"):
                raise RequestError("invalid", f"fileData must be an image, not {file.mime_type!r}", "contents")
            yield Image(file.file_uri)


def _schema(own: dict[str, Any] | None, standard: dict[str, Any] | None) -> str | None:
    if own is not None and standard is not None:
        raise RequestError("invalid", "give `parameters` or `responseSchema`, or its JsonSchema form, but not both")
    return as_json(json_schema(own) if standard is None else standard)


def _response_schema(config: _Generation) -> str | None:
    schema = _schema(config.response_schema, config.response_json_schema)
    if config.response_mime_type == "application/json":
        return schema or as_json(_ANY_JSON)
    if schema and config.response_mime_type == "text/plain":
        raise _invalid("generationConfig.responseMimeType", "a response schema needs application/json")
    return schema


def _effort(config: _Thinking) -> Effort | None:
    level = (config.thinking_level or "").lower()
    if level in ("", "thinking_level_unspecified"):
        return None
    efforts: tuple[Effort, ...] = get_args(Effort)
    for effort in efforts:
        if effort == level:
            return effort
    raise _invalid("generationConfig.thinkingConfig.thinkingLevel", f"it must be one of {', '.join(efforts)}")


def _thinks(config: _Thinking, effort: Effort | None, ignored: set[str]) -> bool | None:
    """Whether the request asks for thinking. A template can turn thinking on or off, but takes no budget of tokens."""
    if config.thinking_budget is None:
        return effort != "none" if effort else None
    if config.thinking_budget > 0:
        ignored.add("generationConfig.thinkingConfig.thinkingBudget")
    return config.thinking_budget != 0


def _tool_choice(
    config: _Calling, tools: Sequence[Tool], ignored: set[str]
) -> tuple[Literal["auto", "none", "required"], str | None]:
    mode = config.mode.upper()
    allowed = set(config.allowed_function_names)
    offered = {tool.name for tool in tools}
    if mode == "NONE":
        return "none", None
    require_offered(config.allowed_function_names, tools, "toolConfig.functionCallingConfig.allowedFunctionNames")
    if mode == "ANY" and len(allowed) == 1:
        return "required", allowed.pop()
    if allowed and allowed != offered:
        ignored.add("toolConfig.functionCallingConfig.allowedFunctionNames")
    if mode == "ANY":
        if not tools:
            raise _invalid("toolConfig.functionCallingConfig.mode", "the request has no function for ANY to call")
        return "required", None
    if mode == "VALIDATED":  # as a tool's `strict` in the other APIs
        ignored.add("toolConfig.functionCallingConfig.mode")
    elif mode not in ("AUTO", "MODE_UNSPECIFIED"):
        raise _invalid("toolConfig.functionCallingConfig.mode", "it must be AUTO, ANY, NONE or VALIDATED")
    return "auto", None
