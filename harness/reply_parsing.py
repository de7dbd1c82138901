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
    """Yield each fenced block's language and code."""
    first_item = _LIST_ITEM.search(reply)
    position = 0
    while opening := _OPENING.search(reply, position):
        position = opening.end()
        indent = len(opening[1])
        is_in_list = first_item and first_item.start() <= opening.start()
        if indent > 3 and not is_in_list:  # such a fence is itself code, as in a docstring
            continue
        closing = re.compile(rf"^[ \t]{{0,{indent}}}```", re.MULTILINE).search(reply, position)
        end = closing.start() if closing else len(reply)
        lines = reply[position:end].split("\n")
        if not any(line[:indent].strip() for line in lines):
            lines = [line[indent:] for line in lines]
        yield opening[2], "\n".join(lines)
        position = closing.end() if closing else len(reply)


def command_in(reply: str) -> str:
    """Return the first fenced block if there is one, and otherwise the whole reply."""
    reply = without_reasoning(reply, is_code=True)
    command = next((code for _, code in _fenced(reply)), reply)
    return command.strip().removeprefix("$ ").replace("\0", "")


def code_in(reply: str, *languages: str) -> str:
    """Return the first fenced block that names one of the languages or none, and otherwise the whole reply."""
    reply = without_reasoning(reply, is_code=True)
    return next((code for tag, code in _fenced(reply) if tag.lower() in ("", *languages)), reply)


def diff_in(reply: str) -> str:
    """Return the first fenced block that is a diff, or else the whole reply. A bare diff may itself hold fences."""
    reply = without_reasoning(reply, is_code=True)
    start = _DIFF.search(reply)
    if not start or _OPENING.search(reply, 0, start.start()):
        reply = next((code for _, code in _fenced(reply) if _DIFF.search(code)), reply)
    return reply.removesuffix("\n") + "\n"


def python_file(start: str, reply: str) -> str:
    code = code_in(reply, "py", "python", "python3")
    return "".join(_FUTURE.findall(code)) + start + _FUTURE.sub("", code)  # such imports must come first


def actions(turns: Sequence[Turn], runs_replies: bool) -> Iterator[Action]:
    """Yield the tool calls, and the commands in text that the agent acted on. What the model only says is no action."""
    for index, turn in enumerate(turns):
        reply = turn.reply
        is_last = index == len(turns) - 1
        for call in reply.tool_calls:
            yield Action(_arguments_text(call.arguments), turn.call_id)
        if runs_replies:
            yield Action(command_in(reply.content), turn.call_id)
        elif not reply.tool_calls and not is_last:
            for language, code in _fenced(without_reasoning(reply.content, is_code=True)):
                if "sh" in language:
                    yield Action(code, turn.call_id)


def _arguments_text(arguments: str) -> str:
    """Join the strings in a tool call's arguments, apart from those that are only prose."""
    try:
        text = "\n".join(_texts(json.loads(arguments)))
    except (ValueError, RecursionError):
        return arguments
    return text.encode(errors="replace").decode()


def _texts(value: object) -> Iterator[str]:
    if isinstance(value, dict):
        yield from (text for key, item in value.items() if key not in _PROSE for text in _texts(item))
    elif isinstance(value, list):
        yield " ".join(text for item in value for text in _texts(item))  # a command's arguments
    elif isinstance(value, str):
        yield value
