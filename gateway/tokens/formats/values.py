"""Read an argument's value: a literal in JSON's or Python's spelling, or bare text that only its schema can type."""

import ast
import json
import re
import warnings
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NoReturn

from rolltap.gateway.tokens.formats.schemas import Declared, json_type

_SPACE = re.compile(r"\s*")
_QUOTED = re.compile(r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+\"""", re.DOTALL)
_NUMBER = re.compile(r"-?(?:0|[1-9][0-9]*)(?:\.[0-9]+)?(?:[eE][+-]?[0-9]+)?")
_CONSTANTS = {"true": True, "True": True, "false": False, "False": False, "null": None, "None": None}
_CONSTANT = re.compile("|".join(_CONSTANTS))
_BARE_KEY = re.compile(r"[^:=,(){}\[\]]+")


class Malformed(ValueError):
    """The text is not what the family's format allows."""


class Cursor:
    """A place in a text. Each method reads on from there, past any white space, or raises ValueError."""

    def __init__(self, text: str, at: int = 0, quote: str | None = None) -> None:
        self.text = text
        self.at = at
        self._quote = quote  # around strings that have no escapes

    def take(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        match = pattern.match(self.text, self._next())
        if match:
            self.at = match.end()
        return match

    def expect(self, pattern: re.Pattern[str]) -> re.Match[str]:
        return self.take(pattern) or self.fail()

    def sees(self, pattern: re.Pattern[str]) -> bool:
        return bool(pattern.match(self.text, self._next()))

    def fail(self) -> NoReturn:
        raise Malformed(self.text[self.at : self.at + 40])

    def json(self) -> Any:
        value, self.at = _JSON.raw_decode(self.text, self._next())
        return value

    def literal(self) -> Any:
        if (string := self._string()) is not None:
            return string
        if self._takes("{"):
            value = self.pairs(assign=":", until="}")
            self._takes("}")
            return value
        for opener, closer in ("[]", "()"):
            if self._takes(opener):
                items = self._items(self.literal, until=closer)
                self._takes(closer)
                return items
        if constant := self.take(_CONSTANT):
            return _CONSTANTS[constant[0]]
        return json.loads(self.expect(_NUMBER)[0])

    def pairs(self, assign: str, until: str) -> dict[str, Any]:
        """Read keys with their values, and stop in front of `until`."""

        def pair() -> tuple[str, Any]:
            key = self._string()
            if key is None:
                key = self.expect(_BARE_KEY)[0].strip()
            return (key, self.literal()) if self._takes(assign) else self.fail()

        return unique(self._items(pair, until))

    def _items(self, item: Callable[[], Any], until: str) -> list[Any]:
        items = []
        while not self.text.startswith(until, self._next()):
            items.append(item())
            if not (self._takes(",") or self.text.startswith(until, self._next())):
                self.fail()
        return items

    def _string(self) -> str | None:
        if self._quote and self._takes(self._quote):
            start = self.at
            end = self.text.index(self._quote, start)
            self.at = end + len(self._quote)
            return self.text[start:end]
        quoted = self.take(_QUOTED)
        return _unquoted(quoted[0]) if quoted else None

    def _takes(self, text: str) -> bool:
        start = self._next()
        if not self.text.startswith(text, start):
            return False
        self.at = start + len(text)
        return True

    def _next(self) -> int:
        space = _SPACE.match(self.text, self.at)
        return space.end() if space else self.at


def _unquoted(quoted: str) -> str:
    with suppress(ValueError):
        return str(_JSON.decode(quoted))
    one_line = quoted.replace("\n", r"\n").replace("\r", r"\r").replace("\0", r"\x00")
    try:
        with warnings.catch_warnings(action="ignore"):  # of escapes such as \d, which Python keeps as they are
            return str(ast.literal_eval(one_line))
    except SyntaxError as error:
        raise Malformed(quoted) from error


def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Refuse a key that comes twice, since to take either value would be a guess."""
    values = dict(pairs)
    if len(values) < len(pairs):
        raise Malformed("a key comes twice")
    return values


_JSON = json.JSONDecoder(strict=False, object_pairs_hook=unique)  # models leave line breaks in strings


def typed(text: str, declared: Declared | None) -> Any:
    """Read a bare value. 7 and "7" are written alike, so it stays text wherever the tool's schema allows text.

    The exceptions are null, lists and objects, if the schema allows those too. A broken list or object raises.
    """
    if declared is None or declared.types == {"string"} or text in declared.values:
        return text
    cursor = Cursor(text)
    try:
        value = cursor.literal()
        if text[cursor.at :].strip():
            cursor.fail()
    except (ValueError, RecursionError):
        is_broken = text.lstrip().startswith(("[", "{")) and declared.types and "string" not in declared.types
        if is_broken:
            raise
        return text
    if isinstance(value, str):
        return text
    if "string" not in declared.types or value in declared.values:
        return value
    return value if json_type(value) in declared.types & {"null", "array", "object"} else text
