"""Messages to text, by the model's chat template: a whole prompt, or only what follows a sampled reply.

Control tokens in what users, tools and models wrote are marked with a cut. The codec encodes its two sides apart, so
they stay text.
"""

import json
import re
import secrets
from collections.abc import Sequence
from typing import Any, NamedTuple

from msgspec.structs import replace

from rolltap.core.errors import RolltapError, describe
from rolltap.gateway.tokens.chat_format import Wire
from rolltap.gateway.tokens.formats.family import any_of, load_family
from rolltap.gateway.tokens.model_files import ModelFiles
from rolltap.gateway.tokens.options import Options
from rolltap.gateway.tokens.parser import undecided
from rolltap.gateway.tokens.proof import find_calls, prove
from rolltap.gateway.tokens.template import compile_template
from rolltap.gateway.types import Request, RequestError, ignored_option
from rolltap.traces.types import Message, Tool, ToolCall

_ONE_ARGUMENT = '{"type": "object", "properties": {"x": {"type": "string", "description": "x"}}}'
_USER = Message("user", "x")


class Ends(NamedTuple):
    """The tokens that the chat template puts after a reply. Some close it, and some open the next turn instead."""

    tokens: frozenset[str]
    closing: frozenset[str]
    of_answer: str | None
    of_calls: str | None


def schema_prompt(schema: str) -> str:
    return f"Give your final answer as JSON that fits this schema:\n{schema}"


class PromptText:
    """`special` and `added` are the texts of the tokenizer's special tokens, and of all that it has added."""

    def __init__(self, files: ModelFiles, family: str | None, special: Sequence[str], added: Sequence[str]) -> None:
        self._template = compile_template(files.template)
        self._named_tokens = files.named_tokens
        self._special = any_of(special)
        self._control = any_of([*special, *(token for token in added if token in files.template)])
        # Placeholders: unguessable, and unchanged by whatever quoting a template applies.
        self.cut = secrets.token_hex(12)
        self._question = secrets.token_hex(12)
        self._reply = secrets.token_hex(12)
        self._tool = Tool(f"t{secrets.token_hex(12)}", "x", _ONE_ARGUMENT)

        self.format = prove(self._rendered, files.template, chosen=load_family(family) if family else None)
        known = self.format.family
        self._options = Options(files.template, known.reasoning, accepts=self._accepts)
        self._shows_names = self._shows([Message("assistant", "x"), Message("user", "x", name=self._reply)])
        self.shows_later_system = self._shows([Message("assistant", "x"), Message("system", self._reply), _USER])
        closers = [markup for markup in known.silent_markup if not (known.start and markup.startswith(known.start))]
        self._closing_markup = re.compile(f"(?:{any_of(closers).pattern})*")
        self.ends = self._find_ends(any_of(added))
        self._end_token = re.compile(rf"\s*({any_of(self.ends.tokens).pattern})")

    def added(self, request: Request) -> tuple[Message, ...]:
        """Return the messages that `whole` puts into the prompt beside the client's."""
        texts = [schema_prompt(request.response_schema)] if request.response_schema else []
        if request.tools and self.format.gateway_lists_tools:
            texts.append(self.format.tools_prompt(request.tools))
        return tuple(Message("system", text) for text in texts)

    def ignored(self, request: Request) -> tuple[str, ...]:
        """Name the request's fields that have no effect, including those that its dialect found."""
        ignored = list(request.ignored)
        if not self._shows_names and any(message.name and message.role != "tool" for message in request.messages):
            ignored.append("messages.name")
        if not self.shows_later_system and any(message.role == "system" for message in request.messages[1:]):
            ignored.append("messages.role")
        return (*ignored, *map(ignored_option, self._options.read(request.template_options)[1]))

    def options(self, request: Request) -> str:
        """Return the request's template options that have an effect, as JSON."""
        if request.template_options == "{}":
            return "{}"
        _, unread = self._options.read(request.template_options)
        given = json.loads(request.template_options)
        return json.dumps({key: value for key, value in given.items() if key not in unread}, sort_keys=True)

    def whole(self, request: Request, add_generation_prompt: bool = True) -> str:
        """Render a whole prompt. A response schema goes into the system message."""
        if self.format.refusal and (request.tools or any(message.tool_calls for message in request.messages)):
            raise RequestError("invalid", self.format.refusal, "tools")
        messages = self._with_system_shown(request.messages)
        if request.response_schema and messages and messages[0].role == "system":
            messages[0] = _with_paragraph(messages[0], schema_prompt(request.response_schema))
        elif request.response_schema:
            messages.insert(0, Message("system", schema_prompt(request.response_schema)))
        return self._text(messages, request.tools, request.template_options, add_generation_prompt)

    def after_ended(self, request: Request, seen: int, end_token: str) -> str:
        """Render what follows the last of the first `seen` messages: a reply that the model ended with this token."""
        text = self._closing_markup.sub("", self._after_reply(request, seen), count=1)
        end = self._end_token.match(text)
        return text[end.end() :] if end and (end[1] == end_token or end[1] in self.ends.closing) else text

    def after_cut(self, request: Request, seen: int, tail: str) -> str:
        """Render what follows a reply that the model did not end, and whose last text is `tail`."""
        return self._unwritten_close(request.messages[seen - 1], tail) + self._after_reply(request, seen)

    def finished(self, request: Request) -> str:
        """Render a conversation that ends with a reply. Its end token follows, unless the template leaves that out."""
        text = self.whole(request, add_generation_prompt=False)
        ended = any(text.rstrip().endswith(token) for token in self.ends.tokens)
        return text if ended else text + self._unwritten_close(request.messages[-1], text)

    def _unwritten_close(self, reply: Message, text: str) -> str:
        """Return what the text lacks of the markup that closes the reply's calls."""
        close = self.format.family.calls[0].close if reply.tool_calls else ""
        return "" if text.endswith(close) else close[len(text) - undecided(text, [close]) :]

    def defused(self, value: Any, role: str) -> Any:
        """Put a cut inside each control token. An assistant may write markup such as <think>, but cannot end a turn."""
        if isinstance(value, str):
            tokens = self._special if role == "assistant" else self._control
            return tokens.sub(lambda match: match[0][0] + self.cut + match[0][1:], value)
        if isinstance(value, list):
            return [self.defused(item, role) for item in value]
        if isinstance(value, dict):
            return {self.defused(key, role): self.defused(item, role) for key, item in value.items()}
        return value

    def _after_reply(self, request: Request, seen: int) -> str:
        """Placeholders stand for the history and the tools, so the cost stays level. A new schema follows the news."""
        later = list(request.messages[seen:])
        if request.response_schema and later:
            later[-1] = _with_paragraph(later[-1], schema_prompt(request.response_schema))
        calls = request.messages[seen - 1].tool_calls
        for tools in ([self._tool] if request.tools else [], request.tools):
            text = self._after(calls, later, tools, request.template_options)
            if self._tool.name not in text:  # some templates list the tools again in each turn
                break
        return text

    def _after(self, calls: Sequence[ToolCall], later: Sequence[Message], tools: Sequence[Tool], options: str) -> str:
        """Render a reply with these calls and the later messages, and return what follows the reply's own text."""
        if not self.format.writes_calls:
            calls = ()
        elif not self.format.writes_several:
            calls = calls[:1]
        stand_ins = tuple(replace(call, arguments='{"x": "x"}') for call in calls)
        reply = Message("assistant", "" if calls else self._reply, tool_calls=stand_ins)
        messages = self._with_system_shown([Message("user", self._question), reply, *later])
        text = self._text(messages, tools, options).partition(self._question)[2]
        if calls and (found := find_calls(text, self.format.family.calls, ())):
            start, section = found
            return text[start + section.end :]
        if self._reply not in text:
            raise RequestError("invalid", "the model's chat template leaves out the assistant's messages", "messages")
        return text.rpartition(self._reply)[2]

    def _find_ends(self, added: re.Pattern[str]) -> Ends:
        def first_token(text: str) -> str | None:
            token = added.match(self._closing_markup.sub("", text, count=1).lstrip())
            return token[0] if token else None

        of_calls = None
        if self.format.writes_calls:
            result = Message("tool", "x", tool_call_id="call00001")
            of_calls = first_token(self._after([ToolCall("call00001", "f", "")], [result], [self._tool], "{}"))
        if ends := self.format.family.ends:
            if not any(map(added.fullmatch, ends)):
                raise RolltapError(f"family {self.format.family.name}: ends: the model has no token {ends[0]}")
            return Ends(frozenset(ends), frozenset(ends), ends[0], of_calls=of_calls if of_calls in ends else None)
        of_answer = first_token(self._after((), [_USER], (), "{}"))
        finished = self.format.variables([_USER, Message("assistant", self._reply)], ())
        of_last = first_token(self._rendered(finished | {"add_generation_prompt": False}).rpartition(self._reply)[2])
        tokens = frozenset(filter(None, [of_answer, of_calls, of_last]))
        closing = frozenset(filter(None, [of_answer, of_last] if of_last else []))
        return Ends(tokens, closing, of_answer=of_answer, of_calls=of_calls)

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

    def _shows(self, messages: Sequence[Message]) -> bool:
        """Whether the placeholder in these later messages is shown, and in its place."""
        try:
            return (
                self._reply
                in self._text([Message("user", self._question), *messages], (), "{}").partition(self._question)[2]
            )
        except RequestError:
            return False

    def _accepts(self, options: Wire) -> bool:
        try:
            return bool(self._rendered(options | self.format.variables([_USER], ())))
        except Exception:
            return False

    def _text(
        self, messages: Sequence[Message], tools: Sequence[Tool], options: str, add_generation_prompt: bool = True
    ) -> str:
        variables = self.defused(self._options.read(options)[0], "user")
        variables["add_generation_prompt"] = add_generation_prompt
        try:
            return self._rendered(variables | self.format.variables(messages, tools, self.defused))
        except Exception as error:
            reason = f"the model's chat template refuses these messages: {describe(error)}"
            raise RequestError("invalid", reason, "messages") from error

    def _rendered(self, variables: Wire) -> str:
        return self._template(self._named_tokens | {"add_generation_prompt": True} | variables)


def _with_paragraph(message: Message, text: str) -> Message:
    return replace(message, content=f"{message.content}\n\n{text}")
