"""Write the grammar, in llguidance's Lark syntax, for a request that requires a tool call or a response schema.

Markup and white space have one spelling, so the model chooses only the tool and the values. Pure functions.

In Qwen's XML tool format, free text is not checked against its schema.
"""

import json
import re
from collections.abc import Iterator, Sequence

from rolltap.gateway.tokens.codec import Codec
from rolltap.gateway.tokens.schemas import (
    Schema,
    arguments_schema,
    listed_values,
    may_be_text,
    resolved,
    response_schema,
)
from rolltap.gateway.types import Request, RequestError
from rolltap.traces.types import Tool

_ANY_TEXT = r"/(.|\n)*/"
_JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": ", "coerce_one_of": True}
_MARK = re.compile(r"(</?(?:tool_call|think)>)")


def reply_grammar(request: Request, codec: Codec, prompt_ids: Sequence[int]) -> str:
    """Write the grammar of a whole reply. A model that reasons may do so first, unless the prompt has closed that."""
    rules = _Rules(codec)
    if request.form:  # it leaves no room to reason
        return f"start: {rules.no_reasoning() if codec.opens_reasoning(prompt_ids) else ''} {request.form}"
    choices = []
    if request.tools and request.tool_choice != "none":
        choices.append(rules.tool_calls(request))
    if request.response_schema and not request.forces_tool:
        choices.append(_json(response_schema(request.response_schema)))
    reasoning = ""
    if codec.reasons and request.prompt is None and not codec.closes_reasoning(prompt_ids):
        reasoning = rules.reasoning(already_open=codec.opens_reasoning(prompt_ids))
    return "\n".join([f"start: {reasoning} ({' | '.join(choices)})", *rules.lines])


class _Rules:
    """Each method returns an expression, and adds to `lines` the rules that it names."""

    def __init__(self, codec: Codec) -> None:
        self.lines: list[str] = []
        self._codec = codec

    def reasoning(self, already_open: bool) -> str:
        if self._codec.tokenizer.token_to_id("</think>") is None:
            thought = self._text_until("</think>")
        else:
            thought = f"{_ANY_TEXT} {self._literal('</think>')}"
        thought += r" /\n{0,2}/"
        return thought if already_open else f"({self._literal('<think>')} {thought})?"

    def no_reasoning(self) -> str:
        return self._literal("\n</think>\n\n")

    def tool_calls(self, request: Request) -> str:
        allowed = (request.required_tool,) if request.required_tool else request.allowed_tools
        tools = [tool for tool in request.tools if not allowed or tool.name in allowed]
        if not tools:
            raise RequestError("invalid", f"none of the allowed tools is offered: {', '.join(allowed)}", "tool_choice")
        call = self._rule(" | ".join(map(self._tool_call, tools)))
        if request.required_tool or request.single_call or self._codec.family == "llama3":
            return call
        return rf'{call} ("\n" {call})*'

    def _tool_call(self, tool: Tool) -> str:
        schema = arguments_schema(tool)
        name = _string(tool.name)
        arguments = _json(schema, lenient=True)
        parts: Sequence[tuple[str, str]]  # each a literal text, and the expression that follows it
        match self._codec.family:
            case "llama3":
                parts = [(f'{{"name": {name}, "parameters": ', arguments), ("}", "")]
            case "hermes":
                parts = [(f'<tool_call>\n{{"name": {name}, "arguments": ', arguments), ("}\n</tool_call>", "")]
            case "fallback":
                parts = [(f'<tool_call>{{"name": {name}, "arguments": ', arguments), ("}</tool_call>", "")]
            case "qwen_xml":
                parameters = " ".join(self._xml_parameters(schema))
                parts = [(f"<tool_call>\n<function={tool.name}>\n", parameters), ("</function>\n</tool_call>", "")]
        return " ".join(f"{self._literal(text)} {expression}" for text, expression in parts)

    def _xml_parameters(self, root: Schema) -> Iterator[str]:
        """Yield an expression for each parameter. Qwen's XML form writes text bare, and any other value as JSON."""
        closer = "\n</parameter>\n"
        schema = resolved(root, root)
        definitions = {key: root[key] for key in ("$defs", "definitions") if key in root}
        for name, declared in schema.get("properties", {}).items():
            declared = resolved(declared, root)
            values = listed_values(declared, root)
            if not may_be_text(declared, root):
                value = f"{_json(declared | definitions, lenient=True)} {_string(closer)}"
            elif values:  # but for null, which would be read back as text
                texts = [own if isinstance(own, str) else json.dumps(own) for own in values if own is not None]
                value = f"({' | '.join(_string(text + closer) for text in texts or ['null'])})"
            else:
                value = self._text_until(closer)
            parameter = _string(f"<parameter={name}>\n") + " " + value
            yield parameter if name in schema.get("required", ()) else f"({parameter})?"

    def _literal(self, text: str) -> str:
        """Match a text exactly. Markup that has a token of its own must be named by that token's id."""
        pieces = []
        for piece in filter(None, _MARK.split(text)):
            token = self._codec.tokenizer.token_to_id(piece) if _MARK.fullmatch(piece) else None
            pieces.append(_string(piece) if token is None else f"<[{token}]>")
        return " ".join(pieces)

    def _text_until(self, end: str) -> str:
        return self._rule(f"{_ANY_TEXT} {_string(end)}", options="[lazy]")

    def _rule(self, expression: str, options: str = "") -> str:
        name = f"rule_{len(self.lines)}"
        self.lines.append(f"{name}{options}: {expression}")
        return name


def _json(schema: Schema, lenient: bool = False) -> str:
    """Match JSON of a schema. `lenient` leaves what no grammar can express, such as `uniqueItems`, unchecked."""
    return "%json " + json.dumps(schema | {"x-guidance": _JSON_STYLE | {"lenient": lenient}})


def _string(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
