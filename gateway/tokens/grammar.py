"""Write the grammar, in llguidance's Lark syntax, for a request that requires a tool call or a response schema.

Markup and white space have one spelling, so the model chooses only the tool and the values. Pure functions.

Where a family writes text bare, that text is not checked against its schema.
"""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

from rolltap.gateway.tokens.codec import Codec
from rolltap.gateway.tokens.formats.family import PLACEHOLDER
from rolltap.gateway.tokens.formats.schemas import (
    Declared,
    Schema,
    arguments_schema,
    json_type,
    listed_values,
    response_schema,
    standalone,
    types_of,
)
from rolltap.gateway.types import Request, RequestError
from rolltap.traces.types import Tool

_ANY_TEXT = r"/(.|\n)*/"
_ANY_KEY = "/[A-Za-z0-9_.-]+/"
_JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": ", "coerce_one_of": True}
_MAX_DEPTH = 4  # of values that a family writes in its own way. Deeper ones are left empty


def reply_grammar(request: Request, codec: Codec, prompt_ids: Sequence[int]) -> str:
    """Write the grammar of a whole reply. A model that reasons may do so first, unless the prompt has closed that."""
    rules = _Rules(codec)
    family = codec.family
    answer_close = rules.literal(family.answer_close)
    if request.form:  # it leaves no room to reason
        return f"start: {rules.literal(codec.answer_opening(prompt_ids))} {request.form} {answer_close}"

    def answers(answer_open: str, written: str) -> str:
        """`written` is the markup that the prompt already ends with."""
        choices = []
        if request.tools and request.tool_choice != "none":
            empty_answer = answer_open + family.before_calls if family.before_calls else ""
            choices.append(f"{rules.literal(empty_answer)} {rules.tool_calls(request, written)}")
        if request.response_schema and not request.forces_tool:
            choices.append(
                f"{rules.literal(answer_open)} {_json(response_schema(request.response_schema))} {answer_close}"
            )
        return f"({' | '.join(choices)})"

    paths = []
    opened = codec.opens_reasoning(prompt_ids)
    if not opened:
        paths.append(answers(codec.answer_opening(prompt_ids), written=family.start))
    if request.prompt is None and codec.may_reason(prompt_ids):
        opening = "" if opened else family.reasoning.open.strip().removeprefix(family.start)
        thought = f"{rules.literal(opening)} {rules.text_until(family.reasoning.close)}"
        paths.append(rf"{thought} /\n{{0,2}}/ {answers(family.answer_open, written='')}")
    return "\n".join([f"start: {' | '.join(paths)}", *rules.lines])


class _Rules:
    """Each method returns an expression, and adds to `lines` the rules that it names."""

    def __init__(self, codec: Codec) -> None:
        self.lines: list[str] = []
        self._codec = codec
        self._layout = codec.family.calls[0]
        self._names: dict[tuple[str, str], str] = {}

    def tool_calls(self, request: Request, written: str) -> str:
        allowed = request.only_tools
        tools = [tool for tool in request.tools if not allowed or tool.name in allowed]
        if not tools:
            raise RequestError("invalid", f"none of the allowed tools is offered: {', '.join(allowed)}", "tool_choice")
        layout = self._layout

        def any_call(markup: str) -> str:
            return self._rule(" | ".join(self._call(markup, tool) for tool in tools))

        calls = any_call((layout.open + layout.call).removeprefix(written))
        if self._codec.format.writes_several and not (request.required_tool or request.single_call):
            calls += f" {any_call(layout.separator + layout.call)}*"
        end = "" if self._codec.calls_end_id == self._codec.end_id else f"<[{self._codec.calls_end_id}]>"
        return f"{calls} {self.literal(layout.close + self._codec.family.after_calls)} {end}"

    def literal(self, text: str) -> str:
        """Match a text exactly. Markup that has a token of its own must be named by that token's id."""
        pieces = re.split(f"({self._codec.added_pattern.pattern})", text)
        ids = self._codec.added_ids
        return " ".join(f"<[{ids[piece]}]>" if piece in ids else _string(piece) for piece in pieces if piece)

    def text_until(self, end: str) -> str:
        token = self._codec.added_pattern.search(end)
        if not token:
            return self._rule(f"{_ANY_TEXT} {_string(end)}", options="[lazy]")
        text = self._rule(f"{_ANY_TEXT} {_string(end[: token.start()])}", terminal=True) if token.start() else _ANY_TEXT
        return f"{text} {self.literal(end[token.start() :])}"

    def _call(self, markup: str, tool: Tool) -> str:
        try:
            schema = arguments_schema(tool)
            arguments = self._arguments(Declared(schema, schema))
        except (TypeError, AttributeError) as error:
            raise RequestError("invalid", f"tool {tool.name}: its schema is not valid: {error}", "tools") from error
        whole = f'{{"name": {{quoted_name}}, "{self._layout.arguments_key}": {{arguments}}}}'
        length = self._codec.family.id_length
        expressions = {
            "name": _string(tool.name),
            "quoted_name": _string(_string(tool.name)),
            "arguments": arguments,
            "id": f"/[A-Za-z0-9]{{{length}}}/" if length else "/[0-9]{1,4}/",
            "index": "/[1-9][0-9]?/",
            "any": "",
        }
        pieces = PLACEHOLDER.split(markup.replace("{object}", whole))
        return " ".join(expressions[piece] if at % 2 else self.literal(piece) for at, piece in enumerate(pieces))

    def _arguments(self, declared: Declared) -> str:
        match self._layout.arguments:
            case "json":
                return self._rule(_json(declared.schema, lenient=True))
            case "python":
                return self._pairs(declared, assign="=", separator=", ", value=_json_of)
            case "bare_keys":
                return self._bare_object(declared, depth=0)
            case "tags" | "elements":
                return self._tagged(declared, depth=0)

    def _pairs(self, declared: Declared, assign: str, separator: str, value: Callable[[Declared], str]) -> str:
        def pair(key: str, own: Declared) -> str:
            return self._rule(f"{key} {_string(assign)} {value(own)}")

        ways = []
        for members, others in _objects(declared):
            if self._layout.arguments == "bare_keys":  # Gemma's templates sort them
                members.sort(key=lambda member: member.key.lower())
            pairs = [(pair(_string(member.key), member.declared), member.required) for member in members]
            if others:
                other = pair(_ANY_KEY, others)
                pairs.append((f"{other} ({_string(separator)} {other})*", False))
            ways.append(self._joined(pairs, separator))
        return _either(ways)

    def _joined(self, items: Sequence[tuple[str, bool]], separator: str) -> str:
        """Match items in order, with a separator between them. Each comes with whether it is required."""
        items = [(self._rule(item), needed) for item, needed in items]
        later = [f"({_string(separator)} {item}){'' if needed else '?'}" for item, needed in items]
        ways = []
        for at, (item, needed) in enumerate(items):
            ways.append(" ".join([item, *later[at + 1 :]]))
            if needed:
                return f"({' | '.join(ways)})"
        return f"({' | '.join(ways)})?" if ways else ""

    def _bare_object(self, declared: Declared, depth: int) -> str:
        if depth >= _MAX_DEPTH:
            return '"{}"'
        value = partial(self._bare, depth=depth + 1)
        return f'"{{" {self._pairs(declared, assign=":", separator=",", value=value)} "}}"'

    def _bare(self, declared: Declared, depth: int) -> str:
        quote = self._layout.quote
        ways = []
        for kind, option in _kinds(declared, untyped=("string", "number", "boolean", "array", "object")):
            if kind == "string":
                ways.append(f"{self.literal(quote)} {self._text(option, closer=quote)}")
            elif kind == "object":
                ways.append(self._bare_object(option, depth))
            elif kind == "array":
                item = self._rule(self._bare(_items(option), depth + 1)) if depth < _MAX_DEPTH else ""
                ways.append(f'"[" ({item} ("," {item})*)? "]"' if item else '"[]"')
            else:
                ways.append(_json_of(option))
        return self._rule(" | ".join(ways))

    def _tagged(self, declared: Declared, depth: int) -> str:
        ways = []
        for members, others in _objects(declared) if depth < _MAX_DEPTH else ():
            tags = [self._tag(own.key, own.declared, depth) + ("" if own.required else "?") for own in members]
            if others and self._layout.arguments == "elements":  # whose closer repeats the key
                raise RequestError("invalid", "this model cannot be held to an object with unlisted keys", "tools")
            if others:
                tags.append(self._tag(None, others, depth) + "*")
            ways.append(" ".join(tags))
        return _either(ways)

    def _tag(self, key: str | None, declared: Declared, depth: int) -> str:
        """Text is written bare. Any other value is JSON, or in the elements style more tags. No key: any."""
        nests = self._layout.arguments == "elements"
        ways = []
        for kind, option in _kinds(declared, untyped=("string",)):
            said = {
                "key": "{key}" if key is None else key,
                "type": kind.replace("integer", "number"),
                "is_text": json.dumps(kind == "string"),
            }
            before, after = (_filled(half, said) for half in self._layout.argument.split("{value}"))
            if kind == "string":
                value = self._text(option, closer=after)
            elif nests and kind == "object":
                value = f"{self._tagged(option, depth + 1)} {self.literal(after)}"
            elif nests and kind == "array":
                items = self._tag("item", _items(option), depth + 1) + "*" if depth < _MAX_DEPTH else ""
                value = f"{items} {self.literal(after)}"
            else:
                value = f"{_json_of(option)} {self.literal(after)}"
            opener = f" {_ANY_KEY} ".join(map(self.literal, before.split("{key}")))
            ways.append((kind, opener, value))
        # Where nothing marks the type, free text already allows every other value.
        free = [way for way in ways if way[0] == "string" and not declared.values]
        if free and len({before for _, before, _ in ways}) == 1 and not nests:
            ways = free
        return self._rule(" | ".join(f"{before} {value}" for _, before, value in ways))

    def _text(self, declared: Declared, closer: str) -> str:
        if declared.values:
            return f"({' | '.join(self.literal(text + closer) for text in declared.values)})"
        return self.text_until(closer)

    def _rule(self, expression: str, options: str = "", terminal: bool = False) -> str:
        if (expression, options) not in self._names:
            name = f"{'TEXT' if terminal else 'rule'}_{len(self.lines)}"
            self._names[expression, options] = name
            self.lines.append(f"{name}{options}: {expression}")
        return self._names[expression, options]


class _Member(NamedTuple):
    key: str
    declared: Declared
    required: bool


def _objects(declared: Declared) -> Iterator[tuple[list[_Member], Declared | None]]:
    """Yield each form of an object: its properties, and the schema of further ones if it asks for any."""
    for option in declared.options:
        properties = option.get("properties", {})
        required = option.get("required", ())
        members = [_Member(key, Declared(own, declared.root), key in required) for key, own in properties.items()]
        others = option.get("additionalProperties", not properties)
        yield members, None if others is False else Declared(others, declared.root)


def _either(ways: Sequence[str]) -> str:
    written = " | ".join(filter(None, ways))
    return written and f"({written})" + ("" if all(ways) else "?")


def _items(declared: Declared) -> Declared:
    return Declared(declared.schema.get("items", {}), declared.root)


def _kinds(declared: Declared, untyped: Sequence[str]) -> Iterator[tuple[str, Declared]]:
    """Yield each type that a value may have, with its schema for that type."""
    for option in declared.options or [{}]:
        values = listed_values(option)
        for kind in dict.fromkeys(types_of(option) or (["object"] if "properties" in option else untyped)):
            narrowed: Schema = {"enum": [own for own in values if json_type(own) == kind]} if values else option
            yield kind, Declared(narrowed | {"type": kind}, declared.root)


def _filled(markup: str, values: dict[str, str]) -> str:
    return PLACEHOLDER.sub(lambda placeholder: values[placeholder[1]], markup)


def _json_of(declared: Declared) -> str:
    return _json(standalone(declared), lenient=True)


def _json(schema: Schema, lenient: bool = False) -> str:
    """Match JSON of a schema. `lenient` leaves what no grammar can express, such as `uniqueItems`, unchecked."""
    return "%json " + json.dumps(schema | {"x-guidance": _JSON_STYLE | {"lenient": lenient}})


def _string(text: Any) -> str:
    return json.dumps(text, ensure_ascii=False)
