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
    whole = tokenizer.encode("a").ids
    own = tokenizer.encode("a", add_special_tokens=False).ids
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
        texts = [token.content for token in added.values()]
        markup = [text for text in texts if text in files.template and len(text.strip()) > 1]
        self._special = _any_of(special)
        self._control = _any_of([*special, *markup])
        self._anchor = next(iter(special), "")
        # Placeholders: unguessable, and unchanged by whatever quoting a template applies.
        self._cut = secrets.token_hex(12)
        self._reply = secrets.token_hex(12)
        self._tool = secrets.token_hex(12)

        # Find out what the template can show, by rendering a placeholder and looking for it.
        user = Message("user", "x")
        if self.family != "fallback" and not self._shows([user], [Tool(self._reply, "x", "{}")]):
            if family:
                raise RolltapError(f"family: the model's chat template has no tools, so it cannot be {family}")
            self.family = "fallback"
        self.syntax = SYNTAX[self.family]
        self.template_hash = digest(f"{self.family}\n{files.template}")
        self._shows_names = self._shows([Message("user", "x", name=self._reply)])
        self.shows_later_system = self._shows([user, Message("assistant", "x"), Message("system", self._reply), user])

        end_tokens = [files.named_tokens.get("eos_token", "")]
        if end_of_turn := self._special.match(self._after_reply([user], (), "{}")):
            end_tokens.append(end_of_turn[0])
        end_ids = [special[token] for token in end_tokens if token in special]
        self.stop_ids = files.eos_ids | set(end_ids)
        self.end_id = end_ids[-1] if end_ids else min(self.stop_ids, default=0)

    def added(self, request: Request) -> tuple[Message, ...]:
        """Return the messages that `render` puts into the prompt beside the client's."""
        if request.tools and self.family == "fallback":
            return (Message("system", tools_prompt(request.tools)),)
        return ()

    def ignored(self, request: Request) -> tuple[str, ...]:
        """Name the request's fields that have no effect, including those that its dialect found."""
        ignored = list(request.ignored)
        if not self._shows_names and any(message.name and message.role != "tool" for message in request.messages):
            ignored.append("messages.name")
        if not self.shows_later_system and any(message.role == "system" for message in request.messages[1:]):
            ignored.append("messages.role")
        return tuple(ignored)

    def options(self, request: Request) -> tuple[str, list[str]]:
        """Return the template options that this template reads, as JSON, and the names of the others."""
        if request.template_options == "{}":
            return "{}", []
        given = json.loads(request.template_options)
        read = {key: value for key, value in given.items() if key in self._source and key not in _SET_HERE}
        return json.dumps(read, sort_keys=True), [ignored_option(key) for key in given if key not in read]

    def render(self, request: Request, window: int | None = None) -> list[int]:
        """Encode a whole prompt with the chat template."""
        messages = self._with_system_shown(request.messages)
        for added in self.added(request):
            if messages and messages[0].role == "system":
                messages[0] = Message("system", f"{messages[0].content}\n\n{added.content}")
            else:
                messages.insert(0, added)
        return self._encode(self._text(messages, request.tools, request.template_options), window)

    def extend(self, request: Request, seen: int, last_sampled: int, window: int | None = None) -> list[int]:
        """Encode what follows a sampled reply, which is the last of the request's first `seen` messages.

        If the model did not end its turn (a length limit, a stop string), the ids begin with the template's end token.
        """
        text = self._after_reply(request.messages[seen:], request.tools, request.template_options)
        ids = self._encode(text, window, midway=True)
        if ids and last_sampled in self.stop_ids and ids[0] in self.stop_ids:
            return ids[1:]
        return ids

    def written(self, reply: str, prompt_ids: Sequence[int]) -> list[int]:
        """Encode a reply that no model sampled, with its end of turn, as an SFT example."""
        opening = "\n</think>\n\n" if self.opens_reasoning(prompt_ids) else ""
        text = opening + self._defused(reply, self._control)
        return [*self._encode(text, window=None, midway=True), self.end_id]

    def encode_raw(self, text: str, window: int, midway: bool = False, quote: str = "") -> list[int]:
        """Encode with no template. A whole text gets what the tokenizer adds, such as a start token, if it lacks that.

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
        """For a template that shows one system message only: join the opening ones, and make later ones the user's."""
        if self.shows_later_system:
            return list(messages)
        opening = next((at for at, message in enumerate(messages) if message.role != "system"), len(messages))
        shown = []
        if opening:
            shown.append(Message("system", "\n\n".join(message.content for message in messages[:opening])))
        for message in messages[opening:]:
            shown.append(Message("user", message.content) if message.role == "system" else message)
        return shown

    def _shows(self, messages: Sequence[Message], tools: Sequence[Tool] = ()) -> bool:
        try:
            return self._reply in self._text(messages, tools, "{}")
        except RequestError:
            return False

    def _after_reply(self, messages: Sequence[Message], tools: Sequence[Tool], options: str) -> str:
        """Render what follows a reply. Placeholders stand for the history and the tools, so the cost stays level."""
        messages = self._with_system_shown([Message("user", "x"), Message("assistant", self._reply), *messages])
        placeholder_tools = [Tool(self._tool, "x", _NO_PARAMETERS)] if tools else []
        for shown in (placeholder_tools, tools):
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
            messages = without_tool_roles(messages)
            tools = ()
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
        """Raise as soon as a very long text clearly exceeds the window, without encoding all of it."""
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
            piece_ids = self._ids(anchor + piece)
            ids += piece_ids[1:] if anchor else piece_ids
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
