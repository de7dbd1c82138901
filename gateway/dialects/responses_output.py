"""The Responses API's reply, whole or as a stream of events.

The message and the tool calls are marked done only once the call is on disk, because Codex acts on an item as soon as
it is done.
"""

import re
import time
from typing import Any

import msgspec

from rolltap.gateway.dialects.base import Exchange
from rolltap.gateway.dialects.openai_shared import error_fields, token_logprobs
from rolltap.gateway.dialects.responses_tools import Toolbox
from rolltap.gateway.types import Event, Finished, Previous, Reasoning, Request, RequestError, Started, Text
from rolltap.traces.types import Call

_Json = dict[str, Any]

_ID_PREFIXES = {"reasoning": "rs", "message": "msg", "function_call": "fc", "custom_tool_call": "ctc"}
_TEXT_EVENTS = {"reasoning": "response.reasoning_text", "message": "response.output_text"}


def previous_response(response_id: str, has_instructions: bool) -> Previous:
    """Read a response's id, which names its call and episode, and says if its history opens with `instructions`.

    Those are not carried over: the new request's take their place.
    """
    match = re.fullmatch(r"resp_([01])([^_]+)_(.+)", response_id)
    if not match:
        raise RequestError("not_found", f"Previous response with id {response_id!r} not found.", "previous_response_id")
    had_instructions, call_id, episode_id = match.groups()
    return Previous(episode_id, call_id, skip=int(had_instructions), at=int(has_instructions))


class ResponsesExchange(Exchange):
    """Codex keeps an item, or runs it, as soon as it is done. So text and calls are done only once on disk."""

    errors_in_stream = ("context",)  # as OpenAI does. Codex compacts on that, and not on a 400

    def __init__(self, request: Request, toolbox: Toolbox, echo: _Json) -> None:
        self.request = request
        self._toolbox = toolbox
        self._echo = echo | {"object": "response", "created_at": int(time.time())}
        self._id = "resp_failed"  # until the call has started
        self._call_id = ""
        self._sequence = -1
        self._output: list[_Json] = []
        self._open: str | None = None  # the type of the item whose text is streaming
        self._pieces: list[str] = []
        self._reasoning_sent = 0
        self._logprobs: list[_Json] = []  # known once the reply has finished
        self._delta = b""  # the open item's delta event, with gaps for its number and text

    def counted(self, tokens: int) -> bytes:
        return msgspec.json.encode({"object": "response.input_tokens", "input_tokens": tokens})

    def whole(self, finished: Finished) -> bytes:
        call = finished.calls[0]
        self._name(call.episode_id, call.call_id)
        if call.reply.reasoning:
            self._text("reasoning", call.reply.reasoning)
        if call.reply.content:
            self._text("message", call.reply.content)
        self._finish(finished)
        return msgspec.json.encode(self._finished_response(call))

    def event(self, event: Event) -> bytes:
        if isinstance(event, Started):
            self._name(event.episode_id, event.call_id)
            return self._begin()
        if isinstance(event, Finished):
            items = self._finish(event)
            response = self._finished_response(event.calls[0])
            return items + self._event(f"response.{response['status']}", response=response)
        if isinstance(event.part, Text):
            return self._text("message", event.part.text)
        if isinstance(event.part, Reasoning) and self._open != "message":
            return self._text("reasoning", event.part.text)
        return b""  # it waits for the end, so that the text stays one item

    def keep_alive(self) -> bytes:
        return self._event("response.in_progress", response=self._response("in_progress"))

    def error_event(self, error: RequestError) -> bytes:
        """Report an error in two events: the SDK raises on the first one's `error`, and Codex reads the second."""
        fields = error_fields(error, "input")
        if not fields["code"]:
            fields["code"] = "server_error" if error.status >= 500 else "invalid_prompt"
        events = self._begin() if self._sequence < 0 else b""
        events += self._event(
            "error", code=fields["code"], message=fields["message"], param=fields["param"], error=fields
        )
        return events + self._event("response.failed", response=self._response("failed", error=fields))

    def _name(self, episode_id: str, call_id: str) -> None:
        self._id = f"resp_{int(bool(self._echo['instructions']))}{call_id}_{episode_id}"
        self._call_id = call_id

    def _begin(self) -> bytes:
        response = self._response("in_progress")
        return b"".join(self._event(kind, response=response) for kind in ("response.created", "response.in_progress"))

    def _text(self, kind: str, text: str) -> bytes:
        start = b"" if self._open == kind else self._close() + self._open_item(kind)
        self._pieces.append(text)
        if kind == "reasoning":
            self._reasoning_sent += len(text)
        self._sequence += 1
        return start + self._delta % (self._sequence, msgspec.json.encode(text))

    def _finish(self, finished: Finished) -> bytes:
        call = finished.calls[0]
        reply = call.reply
        if finished.tokens:
            self._logprobs = token_logprobs(finished.tokens[0])
        events = []
        if self._open != "message" and not reply.tool_calls:  # an empty reply still needs a place in the history
            events += [self._close(), self._open_item("message")]
        events.append(self._close("incomplete" if call.finish_reason == "length" else "completed"))
        events += [self._tool_call(self._toolbox.item(tool_call)) for tool_call in reply.tool_calls]
        if late := reply.reasoning[self._reasoning_sent :]:
            events += [self._text("reasoning", late), self._close()]
        return b"".join(events)

    def _open_item(self, kind: str) -> bytes:
        self._open = kind
        self._pieces = []
        place = self._text_place(kind)
        name = f"{_TEXT_EVENTS[kind]}.delta"
        # A delta is sent for each token, so all but its number and its text is encoded once, here.
        fixed = msgspec.json.encode({"type": name} | place | _logprobs_field(kind, []))[:-1].replace(b"%", b"%%")
        self._delta = b'event: %s\ndata: %s,"sequence_number":%%d,"delta":%%s}\n\n' % (name.encode(), fixed)
        added = self._added(_text_item(kind, []))
        return added + self._event("response.content_part.added", **place, part=_text_part(kind, ""))

    def _close(self, status: str = "completed") -> bytes:
        kind = self._open
        if not kind:
            return b""
        self._open = None
        text = "".join(self._pieces)
        place = self._text_place(kind)
        logprobs = _logprobs_field(kind, self._logprobs)
        part = _text_part(kind, text)
        if self._logprobs:
            part |= logprobs
        return (
            self._event(f"{_TEXT_EVENTS[kind]}.done", **place, **logprobs, text=text)
            + self._event("response.content_part.done", **place, part=part)
            + self._done(_text_item(kind, [part]), status)
        )

    def _tool_call(self, item: _Json) -> bytes:
        field = "arguments" if item["type"] == "function_call" else "input"
        name = f"response.{item['type']}_{field}"
        place = self._place(item["type"])
        return (
            self._added(item | {field: ""})
            + self._event(f"{name}.delta", **place, delta=item[field])
            + self._event(f"{name}.done", **place, **{field: item[field]})
            + self._done(item, "completed")
        )

    def _added(self, item: _Json) -> bytes:
        item = {"id": self._item_id(item["type"]), "status": "in_progress"} | item
        return self._event("response.output_item.added", output_index=len(self._output), item=item)

    def _done(self, item: _Json, status: str) -> bytes:
        item = {"id": self._item_id(item["type"]), "status": status} | item
        self._output.append(item)
        return self._event("response.output_item.done", output_index=len(self._output) - 1, item=item)

    def _item_id(self, kind: str) -> str:
        return f"{_ID_PREFIXES[kind]}_{self._call_id}{len(self._output):02}"

    def _place(self, kind: str) -> _Json:
        return {"item_id": self._item_id(kind), "output_index": len(self._output)}

    def _text_place(self, kind: str) -> _Json:
        return self._place(kind) | {"content_index": 0}

    def _event(self, kind: str, **fields: Any) -> bytes:
        self._sequence += 1
        data = msgspec.json.encode({"type": kind, "sequence_number": self._sequence} | fields)
        return b"event: %s\ndata: %s\n\n" % (kind.encode(), data)

    def _finished_response(self, call: Call) -> _Json:
        usage = {
            "input_tokens": call.prompt_tokens,
            "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
            "output_tokens": call.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": 0},
            "total_tokens": call.prompt_tokens + call.completion_tokens,
        }
        if call.finish_reason == "length":
            return self._response("incomplete", usage=usage, incomplete_details={"reason": "max_output_tokens"})
        return self._response("completed", usage=usage)

    def _response(self, status: str, **fields: Any) -> _Json:
        blank = {"error": None, "incomplete_details": None, "usage": None}
        return {"id": self._id, "status": status, "output": self._output} | self._echo | blank | fields


def _text_item(kind: str, content: list[_Json]) -> _Json:
    own: _Json = {"role": "assistant"} if kind == "message" else {"summary": []}
    return {"type": kind, "content": content} | own


def _text_part(kind: str, text: str) -> _Json:
    if kind == "message":
        return {"type": "output_text", "text": text, "annotations": []}
    return {"type": "reasoning_text", "text": text}


def _logprobs_field(kind: str, logprobs: list[_Json]) -> _Json:
    return {"logprobs": logprobs} if kind == "message" else {}
