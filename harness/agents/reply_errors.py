"""Tell whether a reply of the policy's caused an exception in the user's function.

Only evidence counts. A bug of the user's that was taken for the policy's failure would be trained on.
"""

import ast
import json
import linecache
import re
import traceback
from collections.abc import Iterator, Sequence

from pydantic import BaseModel, ValidationError

from rolltap.traces.types import Turn

# What agent frameworks raise when a model's replies are unusable, or never come to an end.
_MODEL_FAULTS = frozenset(
    {
        *("ModelBehaviorError", "MaxTurnsExceeded"),  # OpenAI Agents SDK
        *("UnexpectedModelBehavior", "UsageLimitExceeded"),  # Pydantic AI
        *("OutputParserException", "GraphRecursionError"),  # LangChain and LangGraph
        "LengthFinishReasonError",  # the openai SDK's parse()
    }
)
_SHORT = 4  # characters. An input of fewer must be a whole word of a reply
_CONVERSION = re.compile(r"(?:invalid literal for int\(\) with base \d+|could not convert string to float): (.*)")


def caused_by_reply(error: BaseException, turns: Sequence[Turn], overflowed: bool) -> bool:
    """`overflowed` says that the gateway refused the episode's last request, since its context window was full."""
    if not turns:
        return False
    said = [turn.reply.content for turn in turns]
    said += [text for turn in turns for call in turn.reply.tool_calls for text in (call.name, call.arguments)]
    for cause in _causes(error):
        if _MODEL_FAULTS.intersection(kind.__name__ for kind in type(cause).__mro__):
            return True
        if overflowed and getattr(cause, "status_code", None) == 400:
            return True
        if _choked_on(cause, said) or _missed_in_reply(cause, said):
            return True
    return False


def _causes(error: BaseException) -> Iterator[BaseException]:
    yield error
    if isinstance(error, BaseExceptionGroup) and len(error.exceptions) == 1:
        yield from _causes(error.exceptions[0])
    elif error.__cause__ and error.__cause__ is not error:
        yield from _causes(error.__cause__)


def _choked_on(error: BaseException, said: Sequence[str]) -> bool:
    """Whether it is an error of parsing or looking up, whose input is something that the policy said."""
    if isinstance(error, KeyError):
        key = str(error.args[0]).strip().lower() if error.args else None
        return key in [text.strip().lower() for text in said]
    if isinstance(error, ValidationError):
        inputs = [fault["input"] for fault in error.errors()]
        return any(_is_part(value if isinstance(value, str) else _as_json(value), said) for value in inputs)
    if isinstance(error, json.JSONDecodeError):
        return _is_part(error.doc, said)
    if isinstance(error, SyntaxError):  # from eval or ast.literal_eval
        return bool(error.text) and _is_part(error.text or "", said)
    conversion = _CONVERSION.fullmatch(str(error)) if isinstance(error, ValueError) else None
    return conversion is not None and _is_part(_unquoted(conversion[1]), said)


def _missed_in_reply(error: BaseException, said: Sequence[str]) -> bool:
    """Whether an expression on a reply found nothing, as `reply.split("#")[1]` or `re.search(p, reply).group()` may."""
    found_none = isinstance(error, AttributeError | TypeError) and str(error).startswith("'NoneType' object")
    is_empty_number = isinstance(error, ValueError) and str(error).endswith(": ''")
    if not (found_none or is_empty_number or isinstance(error, LookupError)):
        return False
    return any(_is_reply(value, said) for value in _operands(error))


def _operands(error: BaseException) -> list[object]:
    """The local variables of the expression that raised, if that fits one line."""
    if not error.__traceback__:
        return []
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    place = traceback.extract_tb(error.__traceback__)[-1]
    if not place.lineno or place.end_lineno != place.lineno:
        return []
    expression = linecache.getline(place.filename, place.lineno).encode()[place.colno : place.end_colno]
    try:
        names = [node.id for node in ast.walk(ast.parse(expression)) if isinstance(node, ast.Name)]
    except SyntaxError:
        return []
    return [frame.f_locals[name] for name in names if name in frame.f_locals]


def _is_reply(value: object, said: Sequence[str]) -> bool:
    """It is a reply's text, that text parsed as JSON, or an SDK's object for a reply."""
    if isinstance(value, BaseModel):
        return bool({"choices", "tool_calls", "output"} & type(value).model_fields.keys())
    if not isinstance(value, str | dict | list):
        return False
    text = value if isinstance(value, str) else _as_json(value)
    return _squeezed(text) in map(_squeezed, said) and (bool(text.strip()) or not said[-1].strip())


def _squeezed(text: str) -> str:
    return "".join(text.split())


def _is_part(piece: str, said: Sequence[str]) -> bool:
    """White space aside. An empty input is the policy's only if it said nothing."""
    piece = _squeezed(piece)
    if not piece:
        return not said[-1].strip()
    if len(piece) < _SHORT:
        return any(re.search(rf"(?<!\w){re.escape(piece)}(?!\w)", text) for text in said)
    return any(piece in _squeezed(text) for text in said)


def _as_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, default=repr, skipkeys=True)


def _unquoted(text: str) -> str:
    try:
        return str(ast.literal_eval(text))
    except (SyntaxError, ValueError):  # Python cuts a long one short, and its start is enough
        return text[1:40].partition("\\")[0]
