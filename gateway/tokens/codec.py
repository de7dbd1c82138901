"""Messages to token ids: a whole prompt, or only what follows a sampled reply."""

import hashlib
import json
import re
import secrets
from collections.abc import Iterable, Sequence
from typing import Any

from rolltap.core.errors import RolltapError, describe
from rolltap.gateway.json_body import parse_arguments
from rolltap.gateway.settings import Family
from rolltap.gateway.tokens.encoder import encoder
from rolltap.gateway.tokens.model_files import ModelFiles
from rolltap.gateway.tokens.template import compile_template
from rolltap.gateway.tokens.tokenizer import added_tokens, load_tokenizer
from rolltap.gateway.tokens.tool_formats import SYNTAX, detect_family, tools_prompt, without_tool_roles
from rolltap.gateway.types import ContextOverflow, Request, RequestError, ignored_option
from rolltap.traces.types import Message, Tool

_SET_HERE = ("messages", "tools", "add_generation_prompt")
_NO_PARAMETERS = '{"type": "object", "properties": {}}'


def digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def _any_of(tokens: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, tokens)) or "(?!)")


def _ids_around_a_text(tokenizer: Any) -> tuple[list[int], list[int]]:
    """Find what the tokenizer puts before and after a whole text, such as a start token."""
    whole, own = tokenizer.encode("a").ids, tokenizer.encode("a", add_special_tokens=False).ids
    start = next(at for at in range(len(whole) + 1) if whole[at : at + len(own)] == own)
    return whole[:start], whole[start + len(own) :]


class Codec:
    def __init__(self, files: ModelFiles, family: Family | None = None) -> None:
        try:
            self.tokenizer = load_tokenizer(files.tokenizer)
        except Exception as error:
            raise RolltapError(f"the model's tokenizer.json does not load: {describe(error)}") from error
        self._ids = encoder(self.tokenizer, files.tokenizer)
        self._opening_ids, self._closing_ids = _ids_around_a_text(self.tokenizer)
        self.vocabulary: int = self.tokenizer.get_vocab_size()
        self.logits = max(self.vocabulary, files.logits)
        self.family = family or files.family or detect_family(files.template)
        self.reasons = "</think>" in files.template
        self.tokenizer_hash = digest(files.tokenizer)
        self._template = compile_template(files.template)
        self._source = files.template
        self._named_tokens = files.named_tokens

        added = added_tokens(self.tokenizer)
        special = {token.content: key for key, token in added.items() if token.special}
        markup = [t.content for t in added.values() if t.content in files.template and len(t.content.strip()) > 1]
        self._special, self._control = _any_of(special), _any_of([*special, *markup])
        self._anchor = next(iter(special), "")
        # Unguessable, and unchanged by whatever quoting a template applies.
        self._cut, self._reply, self._tool = (secrets.token_hex(12) for _ in range(3))

        if self.family != "fallback" and not self._shows([Message("user", "x")], [Tool(self._reply, "x", "{}")]):
            if family:
                raise RolltapError(f"family: the model's chat template has no tools, so it cannot be {family}")
            self.family = "fallback"
        self.syntax = SYNTAX[self.family]
        self.template_hash = digest(f"{self.family}\n{files.template}")
        self._shows_names = self._shows([Message("user", "x", name=self._reply)])
        turn = [Message("user", "x"), Message("assistant", "x")]
        self.shows_later_system = self._shows([*turn, Message("system", self._reply), turn[0]])

        end_of_turn = self._special.match(self._after_reply([Message("user", "x")], (), "{}"))
        ends = [files.named_tokens.get("eos_token", ""), end_of_turn[0] if end_of_turn else ""]
        self.stop_ids = files.eos_ids | {special[token] for token in ends if token in special}
        self.end_id = next(
            (special[token] for token in reversed(ends) if token in special), min(self.stop_ids, default=0)
        )

    def added(self, request: Request) -> tuple[Message, ...]:
        """What `render` puts into the prompt beside the client's messages."""
        return (Message("system", tools_prompt(request.tools)),) if request.tools and self.family == "fallback" else ()

    def ignored(self, request: Request) -> tuple[str, ...]:
        """What of the request has no effect, the dialect's findings included."""
        named = not self._shows_names and any(m.name and m.role != "tool" for m in request.messages)
        recast = not self.shows_later_system and any(m.role == "system" for m in request.messages[1:])
        return (*request.ignored, *["messages.name"] * named, *["messages.role"] * recast)

    def options(self, request: Request) -> tuple[str, list[str]]:
        """The template options that this template reads, as JSON, and the names of the others."""
        if request.template_options == "{}":
            return "{}", []
        given = json.loads(request.template_options)
        read = {key: value for key, value in given.items() if key in self._source and key not in _SET_HERE}
        return json.dumps(read, sort_keys=True), [ignored_option(key) for key in given if key not in read]

    def render(self, request: Request, window: int | None = None) -> list[int]:
        messages = self._with_system_shown(request.messages)
        for added in self.added(request):
            own = f"{messages.pop(0).content}\n\n" if messages and messages[0].role == "system" else ""
            messages.insert(0, Message("system", own + added.content))
        return self._encode(self._text(messages, request.tools, request.template_options), window)

    def extend(self, request: Request, seen: int, last_sampled: int, window: int | None = None) -> list[int]:
        """The ids that follow a sampled reply, which is the last of the request's first `seen` messages.

        If the model did not end its turn (a length limit, a stop string), they begin with the template's end token.
        """
        text = self._after_reply(request.messages[seen:], request.tools, request.template_options)
        ids = self._encode(text, window, midway=True)
        return ids[1:] if ids and last_sampled in self.stop_ids and ids[0] in self.stop_ids else ids

    def written(self, reply: str, prompt_ids: Sequence[int]) -> list[int]:
        """The ids of a reply that no model sampled, with its end of turn: an example to imitate."""
        opening = "\n</think>\n\n" if self.opens_reasoning(prompt_ids) else ""
        return [*self._encode(opening + self._defused(reply, self._control), None, midway=True), self.end_id]

    def encode_raw(self, text: str, window: int, midway: bool = False, quote: str = "") -> list[int]:
        """With no template. A whole text gets what the tokenizer adds, such as a start token, unless it has that.

        A quote goes first, but after a start token that does not also open each turn.
        """
        start = self._named_tokens.get("bos_token") or self._cut
        if quote:
            lead = start if text.startswith(start) and text.count(start) == 1 else ""
            text = lead + quote + text.removeprefix(lead)
        if midway or text.startswith(start):
            return self._encode(text, window, midway)
        self._refuse_oversized(text, window)
        return [*self._opening_ids, *self._ids(text), *self._closing_ids]

    def decode(self, ids: Sequence[int]) -> str:
        return str(self.tokenizer.decode(ids, skip_special_tokens=False))

    def opens_reasoning(self, prompt_ids: Sequence[int]) -> bool:
        return self.reasons and self.decode(prompt_ids[-8:]).rstrip().endswith("<think>")

    def closes_reasoning(self, prompt_ids: Sequence[int]) -> bool:
        return self.decode(prompt_ids[-8:]).rstrip().endswith("</think>")

    def _with_system_shown(self, messages: Sequence[Message]) -> list[Message]:
        """Where a template has no place for a later system message, one joins those that open, or is the user's."""
        if self.shows_later_system:
            return list(messages)
        opening = next((at for at, message in enumerate(messages) if message.role != "system"), len(messages))
        joined = [Message("system", "\n\n".join(m.content for m in messages[:opening]))] if opening else []
        return joined + [Message("user", m.content) if m.role == "system" else m for m in messages[opening:]]

    def _shows(self, messages: Sequence[Message], tools: Sequence[Tool] = ()) -> bool:
        try:
            return self._reply in self._text(messages, tools, "{}")
        except RequestError:
            return False

    def _after_reply(self, messages: Sequence[Message], tools: Sequence[Tool], options: str) -> str:
        """Short stand-ins take the place of the history and the tools, so the work does not grow with them."""
        messages = self._with_system_shown([Message("user", "x"), Message("assistant", self._reply), *messages])
        for shown in ([Tool(self._tool, "x", _NO_PARAMETERS)] if tools else [], tools):
            _, found, text = self._text(messages, shown, options).rpartition(self._reply)
            if not found:
                raise RequestError(
                    "invalid", "the model's chat template leaves out the assistant's messages", "messages"
                )
            if self._tool not in text:  # some templates list the tools again in each turn
                break
        return text

    def _text(self, messages: Sequence[Message], tools: Sequence[Tool], options: str) -> str:
        if self.family == "fallback":
            messages, tools = without_tool_roles(messages), ()
        variables = self._named_tokens | self._defused(json.loads(options), self._control)
        variables["messages"] = [
            # An assistant may write its family's markup, such as <think>, but cannot end a turn.
            self._defused(_message(m), self._special if m.role == "assistant" else self._control)
            for m in messages
        ]
        variables["tools"] = [self._defused(_tool(tool), self._control) for tool in tools] or None
        try:
            return self._template(variables, add_generation_prompt=True)
        except Exception as error:
            reason = f"the model's chat template refuses these messages: {describe(error)}"
            raise RequestError("invalid", reason, "messages") from error

    def _defused(self, value: Any, tokens: re.Pattern[str]) -> Any:
        """Put a cut inside the text of each control token. `_encode` encodes the two sides apart, as text."""
        if isinstance(value, str):
            return tokens.sub(lambda match: match[0][0] + self._cut + match[0][1:], value)
        if isinstance(value, list):
            return [self._defused(item, tokens) for item in value]
        if isinstance(value, dict):
            return {self._defused(key, tokens): self._defused(item, tokens) for key, item in value.items()}
        return value

    def _refuse_oversized(self, text: str, window: int) -> None:
        """Encoding megabytes is wasted if they cannot fit, so this reads only until the window is clearly exceeded."""
        if len(text) <= 16 * window:
            return
        tokens = start = 0
        while start < len(text):
            end = min(len(text), start + max(window, start // 2))
            tokens += len(self._ids(text[start:end]))
            if tokens > 2 * window:
                raise ContextOverflow(tokens * len(text) // end, window)
            start = end

    def _encode(self, text: str, window: int | None, midway: bool = False) -> list[int]:
        if window:
            self._refuse_oversized(text.replace(self._cut, ""), window)
        ids: list[int] = []
        for index, piece in enumerate(text.split(self._cut)):
            # SentencePiece puts a space before the start of a text, so later pieces are encoded behind a token.
            anchor = self._anchor if index or midway else ""
            ids += self._ids(anchor + piece)[bool(anchor) :]
        return ids


def _message(message: Message) -> dict[str, Any]:
    calls = [
        {"id": c.id, "type": "function", "function": {"name": c.name, "arguments": parse_arguments(c.arguments)}}
        for c in message.tool_calls
    ]
    optional = {
        "reasoning_content": message.reasoning,
        "tool_calls": calls,
        "tool_call_id": message.tool_call_id,
        "name": message.name,
    }
    return {"role": message.role, "content": message.content} | {key: value for key, value in optional.items() if value}


def _tool(tool: Tool) -> dict[str, Any]:
    function = {"name": tool.name, "description": tool.description, "parameters": json.loads(tool.parameters or "null")}
    return {"type": "function", "function": {key: value for key, value in function.items() if value is not None}}
