"""Decide whether the policy's reply caused an exception in the user's function. Pure functions.

Only evidence in the exception counts. A bug of the user's that was taken for the policy's failure would be trained on.
"""

import ast
import json
import re
from collections.abc import Iterator, Sequence

from pydantic import ValidationError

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
        if _choked_on(cause, said):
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


def _is_part(piece: str, said: Sequence[str]) -> bool:
    """White space aside. An empty input is the policy's only if it said nothing."""
    piece = "".join(piece.split())
    squeezed = ["".join(text.split()) for text in said]
    return any(piece in text for text in squeezed) if piece else not squeezed[-1]


def _as_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, default=repr, skipkeys=True)


def _unquoted(text: str) -> str:
    try:
        return str(ast.literal_eval(text))
    except (SyntaxError, ValueError):  # Python cuts a long one short, and its start is enough
        return text[1:40].partition("\\")[0]
