"""Mask keys and passwords in a trace's text. It knows them by their shapes, so it will miss some.

It does not look into images or episode ids.
"""

import re
from collections.abc import Sequence
from typing import Any, TypeVar

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from rolltap.core.errors import RolltapError
from rolltap.traces.types import Call, Image, Message, Trace

MASK = "[secret]"

T = TypeVar("T")

_NAME = (
    r"(?:passw(?:or)?d|passphrase|secret(?:_key_base)?|token|credentials?"
    r"|(?:api|access|private|secret|account|auth|admin)[_-]?key)"
)
_START = r"(?:(?<![\w-])|(?<=\\[nt])|(?<=[\d\[]m)|(?<=\[K))"  # of a word, also after an escape or a terminal's colour
_QUOTED = r"""(?:\\"([^"\n\\]{4,}+)|"((?:[^"\n\\]|\\.){4,}+)|'([^'\n]{4,}+))"""
_CODE = r"""[$<{(\[]|[A-Za-z_][\w.]{0,80}(?:\[["'\d]|\((?:["')]|[A-Za-z_.]{1,80}[,)]))"""  # a variable, lookup or call
_BARE = rf"""(?!{_CODE})((?:[^\s"'`\\]|\\[^nt"\s]){{6,}}+)"""
# Each has the words without which it cannot match, which spare most texts the search. Its last group is the secret.
_SHAPES = (
    ("private key", r"(-----BEGIN [A-Z ]{0,30}PRIVATE KEY[A-Z ]{0,10}-----(?s:.*?)(?:-----END [A-Z ]{1,50}-----|\Z))"),
    ("sk-", rf"{_START}(sk-[\w-]{{16,}})"),
    ("k_live_|k_test_", r"([sr]k_(?:live|test)_\w{16,})"),
    ("ghp_|gho_|ghu_|ghs_|ghr_|github_pat_|glpat-", r"((?:gh[pousr]_|github_pat_|glpat-)[\w-]{20,})"),
    ("hf_|npm_|gsk_|xai-|pypi-", r"((?:hf_|npm_|gsk_|xai-)[A-Za-z0-9]{30,}|pypi-[\w-]{50,})"),
    ("akia|asia", r"(A[KS]IA[A-Z0-9]{16})\b"),
    ("aiza|ya29.", r"(AIza[\w-]{35}|ya29\.[\w-]{20,})"),
    ("xox", r"(xox[a-z]-[\w-]{10,})"),
    ("hooks.slack.com", r"hooks\.slack\.com/services/([\w/]+)"),
    (".eyj", rf"{_START}(eyJ[\w-]{{8,2000}}+\.eyJ[\w-]{{8,}}+\.[\w-]*)"),
    ("://", r"://[^\s/:@\"']{0,200}:([^\s/\"']{1,500})@"),
    ("bearer", r"(?i:bearer) +((?=[\w.~+/=-]{0,200}\d)[\w.~+/=-]{12,})"),
    ("authorization", r"""(?i:authorization)\\?["']?[:=] *\\?["']?\w{1,20} +([\w.~+/=-]{8,})"""),
    # A name that says so, given a quoted value, or a bare one that is no code.
    ("pass|secret|token|credential|key", rf"""(?i:{_NAME})(?:\\?["']? *+[:=] *+| ++){_QUOTED}"""),
    ("pass|secret|token|credential|key", rf"(?i:{_NAME})(?:[=:] *+| ++= ++(?=\S{{0,50}}\d)){_BARE}"),
    ("--", rf"""--(?i:[\w-]{{0,20}}{_NAME})(?:["'], *["']| +)([^\s"'$<-][^\s"']{{3,}})"""),
)
_SECRET_NAME = re.compile(rf"(?:{_NAME}|authorization|cookie)$", re.IGNORECASE)
_JSON_FIELDS = ("arguments", "parameters", "metadata", "template_options", "response_schema")
_KEYS = ("episode_id", "call_id", "parent_id", "id", "tool_call_id", "role", "status", "purpose", "kind", "tier")


class Masker:
    def __init__(self, patterns: Sequence[str] = ()) -> None:
        """`patterns` are the user's own regular expressions, whose whole matches are masked."""
        self.count = 0
        self._shapes = [(words.split("|"), re.compile(shape)) for words, shape in _SHAPES]
        try:
            self._own = [re.compile(pattern) for pattern in patterns]
        except re.error as error:
            raise RolltapError(f"--secret: {error.pattern!r} is not a regular expression: {error}") from error

    def trace(self, trace: Trace) -> Trace:
        """Mask a trace. This also drops its token ids, which spell out the text, and the files that the agent left."""
        calls = tuple(replace(call, prompt_ids=(), sampled_ids=(), logprobs=()) for call in trace.calls)
        return self._masked(replace(trace, calls=calls, attempt=None))

    def text(self, text: str) -> str:
        return self._with_places(text)[0]

    def _with_places(self, text: str, places: Sequence[int] = ()) -> tuple[str, list[int]]:
        """Mask a text. Returns it, and where these offsets into the original now lie."""
        lower = text.lower()
        shapes = (shape for words, shape in self._shapes if any(word in lower for word in words))
        spans = [match.span(match.lastindex or 0) for shape in shapes for match in shape.finditer(text)]
        spans += [match.span() for pattern in self._own for match in pattern.finditer(text) if match[0]]
        parts = []
        done = 0
        moved = list(places)
        for start, end in sorted(spans):
            inserted = 0
            if start >= done:  # overlapping secrets share one mask
                parts += [text[done:start], MASK]
                inserted = len(MASK)
                self.count += 1
            if end > done:
                shift = inserted - (end - max(start, done))
                moved = [new + shift if old >= end else new for old, new in zip(places, moved, strict=True)]
                done = end
        return "".join([*parts, text[done:]]), moved

    def _masked(self, value: T, name: str = "") -> T:
        masked: Any = value
        if isinstance(value, str) and value and name not in _KEYS:
            masked = self._json(value) if name in _JSON_FIELDS else self.text(value)
        elif isinstance(value, tuple):
            masked = tuple(map(self._masked, value))
        elif isinstance(value, Image) and value.url.startswith("data:"):
            pass
        elif isinstance(value, Message) and value.images:
            content, places = self._with_places(value.content, [image.at for image in value.images])
            images = tuple(replace(self._masked(image), at=at) for image, at in zip(value.images, places, strict=True))
            masked = replace(self._masked(replace(value, content="", images=())), content=content, images=images)
        elif isinstance(value, Struct):
            names = _CALL_TEXT if isinstance(value, Call) else value.__struct_fields__
            own = ((name, getattr(value, name)) for name in names)
            masked = replace(value, **{name: self._masked(field, name) for name, field in own if field})
        result: T = masked
        return result

    def _json(self, text: str) -> str:
        """Mask JSON string by string, so that escapes hide nothing and it stays JSON."""

        def masked(value: object, name: str = "") -> object:
            if isinstance(value, dict):
                named = str(value.get("name", ""))  # as in a list of environment variables
                return {self.text(key): masked(item, named if key == "value" else key) for key, item in value.items()}
            if isinstance(value, list):
                flags = [name, *(item if isinstance(item, str) and item.startswith("--") else name for item in value)]
                return list(map(masked, value, flags))
            if value in (None, "") or isinstance(value, bool):
                return value
            if _SECRET_NAME.search(name):
                self.count += 1
                return MASK
            cleaned = self.text(str(value))
            return value if cleaned == str(value) else cleaned

        try:
            return msgspec.json.encode(masked(msgspec.json.decode(text))).decode()
        except (msgspec.DecodeError, RecursionError):
            return self.text(text)


_CALL_TEXT = (
    "error",
    "messages",
    "added",
    "tools",
    "reply",
    "stop_string",
    "model",
    "requested_model",
    "sampling",
    "memory",
)
