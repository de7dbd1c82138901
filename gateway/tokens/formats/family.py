"""A family's file: the markup around its models' reasoning, answers and tool calls.

White space in markup is written as given, and read loosely. families/ has an example of every key.
"""

import re
import tomllib
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field, model_validator

from rolltap.core.errors import RolltapError, describe
from rolltap.core.settings import Settings, validated

FALLBACK = "fallback"
PLACEHOLDER = re.compile(r"\{(\w+)\}")

_SHIPPED = Path(__file__).parent / "families"
_AFTER_A_TAG = re.compile(r"(?<=>)(\[|\w*:)$")  # the bracket of a list, or a label such as call:
_IN_A_CALL = {"name", "arguments", "object", "id", "index", "any"}
_IN_AN_ARGUMENT = {"key", "value", "type", "is_text"}


class Layout(Settings):
    """One way to write tool calls: `open`, then each `call` with `separator` between them, then `close`.

    `call` holds {name} and {arguments}, or {object}: a JSON object with both. It may also hold the call's {id}, its
    {index} from 1, and {any} for text that means nothing.
    """

    open: str = ""
    call: str
    separator: str = ""
    close: str = ""
    arguments: Literal["json", "python", "bare_keys", "tags", "elements"] = "json"
    arguments_key: str = "arguments"  # in {object}
    argument: str = ""  # for tags and elements: {key} and {value}, and perhaps its JSON {type} or {is_text}
    quote: str = '"'  # for bare_keys: what stands on both sides of a string
    unmarked: bool = False  # it looks like plain text, so it counts only at the start of an answer
    namespaces: bool = False  # the prompt offers a tool as name.*, so the model may call it as name.anything

    @model_validator(mode="after")
    def _complete(self) -> Self:
        used = PLACEHOLDER.findall(self.call)
        in_argument = PLACEHOLDER.findall(self.argument)
        around = PLACEHOLDER.findall(self.open + self.separator + self.close)
        if unknown := (set(used) - _IN_A_CALL) | (set(in_argument) - _IN_AN_ARGUMENT) | set(around):
            raise ValueError(f"there is no placeholder {{{min(unknown)}}} for that key")
        is_named = "object" in used or "{name}" in self.call.partition("{arguments}")[0]
        if used.count("object") + used.count("arguments") != 1 or not is_named:
            raise ValueError("call needs {name} and {arguments}, in that order, or {object}")
        if not (self.unmarked or self.opener):
            raise ValueError("open or call must begin with markup, unless unmarked = true")
        if self.argument and self.arguments not in ("tags", "elements"):
            raise ValueError('argument has no effect unless arguments = "tags" or "elements"')
        if self.quote != '"' and self.arguments != "bare_keys":
            raise ValueError('quote has no effect unless arguments = "bare_keys"')
        if self.arguments_key != "arguments" and "object" not in used:
            raise ValueError("arguments_key has no effect unless call holds {object}")
        if self.arguments in ("tags", "elements"):
            before, _, after = self.argument.partition("{value}")
            if not ("{key}" in before and after.strip() and in_argument.count("value") == 1):
                raise ValueError("argument needs {key}, then {value}, then the markup that ends it")
        return self

    @property
    def opener(self) -> str:
        """The markup by which such calls are noticed. It is short, so that a call that breaks early is noticed too."""
        markup = PLACEHOLDER.split(self.open or self.call)[0].strip().partition("\n")[0]
        return _AFTER_A_TAG.sub("", markup)


class Reasoning(Settings):
    open: str = Field(default="<think>", pattern=r"\S")
    close: str = Field(default="</think>", pattern=r"\S")
    skip: str = "\n</think>\n\n"  # ends a reasoning that the prompt has opened, with nothing in it
    anywhere: bool = False  # False: only at the start of a reply
    field: str = "reasoning_content"  # of a message, as the chat template reads it
    efforts: tuple[str, ...] = ()  # that the model knows, if its chat template does not name them
    on: dict[str, Any] = Field(default_factory=dict)  # template options that stand for enable_thinking
    off: dict[str, Any] = Field(default_factory=dict)


class Family(Settings):
    name: str
    calls: tuple[Layout, ...] = Field(min_length=1)
    reasoning: Reasoning = Reasoning()

    # For a reply that is a series of messages.
    start: str = ""  # begins each message. The prompt ends with it
    answer_open: str = ""
    answer_close: str = ""
    before_calls: str = ""  # closes an answer, where calls can only follow one
    after_calls: str = ""
    silent: tuple[str, ...] = ()  # other markup that is no part of the answer
    ends: tuple[str, ...] = ()  # the tokens that end a reply, if the chat template would mislead

    # For a model that names its calls, and expects those names in the results.
    call_id: str | None = None  # from {name} and {id}
    id_length: int | None = Field(default=None, ge=1, le=32)  # in letters and digits. None: calls are counted from 0

    # For a chat template that leaves part of the format to its user.
    known_by: tuple[str, ...] = ()  # texts in such a template, any of which shows the family
    tools_field: str | None = None  # of the system message, which takes the tools as JSON
    unlisted_tools: bool = False  # if the template does not list them, the gateway does
    result_role: str = "tool"

    @property
    def silent_markup(self) -> tuple[str, ...]:
        markup = (self.start, self.answer_open, self.answer_close, self.before_calls, self.after_calls, *self.silent)
        return tuple(filter(None, markup))


def any_of(texts: Iterable[str]) -> re.Pattern[str]:
    """Match any of the texts, and of two that start in one place the longer."""
    return re.compile("|".join(map(re.escape, sorted(filter(None, texts), key=len, reverse=True))) or "(?!)")


def shipped_names() -> list[str]:
    return sorted(path.stem for path in _SHIPPED.glob("*.toml"))


@cache
def shipped(name: str) -> Family:
    return read_family(_SHIPPED / f"{name}.toml")


def load_family(name_or_path: str) -> Family:
    if name_or_path in shipped_names():
        return shipped(name_or_path)
    if not name_or_path.endswith(".toml"):
        raise RolltapError(f"{name_or_path!r} is no family. Give a .toml file, or one of {', '.join(shipped_names())}")
    return read_family(Path(name_or_path))


def read_family(path: Path) -> Family:
    try:
        data = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise RolltapError(f"{path}: {describe(error)}") from error
    return validated(Family, {"name": path.stem} | data, str(path))
