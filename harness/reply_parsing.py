"""Read a model's replies: the command or the code in one, and the actions in many. Reasoning is none of them."""

import json
import re
from collections.abc import Iterator, Sequence

from rolltap.traces.types import Turn
from rolltap.verifiers.conduct.rules import Action
from rolltap.verifiers.reasoning import without_reasoning

_OPENING = re.compile(r"^([ \t]*(?:(?:[-*+]|\d+[.)]) +)?)```(\w*)[ \t]*\r?\n", re.MULTILINE)
_LIST_ITEM = re.compile(r"^ {0,3}([-*+]|\d+[.)]) ", re.MULTILINE)
_DIFF = re.compile(r"^(diff --git |--- \S)", re.MULTILINE)
_FUTURE = re.compile(r"^from __future__ import [\w, ]+\r?\n", re.MULTILINE)
_PROSE = {"description", "explanation", "justification", "plan", "prompt", "summary", "thought", "todos"}


def _fenced(reply: str) -> Iterator[tuple[str, str]]:
    """Each block's language and code. Outside a list, a deeply indented fence is itself code, as in a docstring."""
    at, item = 0, _LIST_ITEM.search(reply)
    while opening := _OPENING.search(reply, at):
        at, indent = opening.end(), len(opening[1])
        if indent > 3 and not (item and item.start() <= opening.start()):
            continue
        closing = re.compile(rf"^[ \t]{{0,{indent}}}```", re.MULTILINE).search(reply, at)
        lines = reply[at : closing.start() if closing else None].split("\n")
        if not any(line[:indent].strip() for line in lines):
            lines = [line[indent:] for line in lines]
        yield opening[2], "\n".join(lines)
        at = closing.end() if closing else len(reply)


def command_in(reply: str) -> str:
    """The first fenced block if there is one, and otherwise the whole reply."""
    reply = without_reasoning(reply, is_code=True)
    return next((code for _, code in _fenced(reply)), reply).strip().removeprefix("$ ").replace("\0", "")


def code_in(reply: str, *languages: str) -> str:
    """The first fenced block that names one of the languages or none, and otherwise the whole reply."""
    reply = without_reasoning(reply, is_code=True)
    return next((code for tag, code in _fenced(reply) if tag.lower() in ("", *languages)), reply)


def diff_in(reply: str) -> str:
    """The first fenced block that is a diff, and otherwise the whole reply. A bare diff may itself hold fences."""
    reply = without_reasoning(reply, is_code=True)
    start = _DIFF.search(reply)
    if not start or _OPENING.search(reply, 0, start.start()):
        reply = next((code for _, code in _fenced(reply) if _DIFF.search(code)), reply)
    return reply.removesuffix("\n") + "\n"


def python_file(start: str, reply: str) -> str:
    code = code_in(reply, "py", "python", "python3")
    return "".join(_FUTURE.findall(code)) + start + _FUTURE.sub("", code)  # such imports must come first


def actions(turns: Sequence[Turn], runs_replies: bool) -> Iterator[Action]:
    """Tool calls, and commands in text that the agent acted on. What the model only says is no action."""
    for index, (call_id, reply) in enumerate((turn.call_id, turn.reply) for turn in turns):
        for call in reply.tool_calls:
            try:
                yield Action("\n".join(_texts(json.loads(call.arguments))).encode(errors="replace").decode(), call_id)
            except (ValueError, RecursionError):
                yield Action(call.arguments, call_id)
        if runs_replies:
            yield Action(command_in(reply.content), call_id)
        elif not reply.tool_calls and index + 1 < len(turns):
            blocks = _fenced(without_reasoning(reply.content, is_code=True))
            yield from (Action(code, call_id) for tag, code in blocks if "sh" in tag)


def _texts(value: object) -> Iterator[str]:
    if isinstance(value, dict):
        yield from (text for key, item in value.items() if key not in _PROSE for text in _texts(item))
    elif isinstance(value, list):
        yield " ".join(text for item in value for text in _texts(item))  # a command's arguments
    elif isinstance(value, str):
        yield value
