"""Build one reply from sampled ids: decode them, watch for stop strings, and parse the text."""

import math
from bisect import bisect_left
from collections.abc import Sequence

from rolltap.gateway.engines.base import EngineError, Tokens
from rolltap.gateway.tokens.codec import Codec
from rolltap.gateway.tokens.parser import Markup, Opening, ReplyParser, undecided
from rolltap.gateway.types import Part, Request, Text, reply_of
from rolltap.traces.types import FinishReason, Message, ToolCall

_PLAIN_TEXT = Markup(family=None, reasons=False, with_calls=False)


class Reply:
    def __init__(self, codec: Codec, request: Request, opening: Opening) -> None:
        self.ids: list[int] = []
        self.logprobs: list[float] = []
        self.weight_version = 0
        self.finish: FinishReason | None = None
        self.stop_string: str | None = None
        tools = () if request.tool_choice == "none" else request.tools
        markup = codec.markup(with_calls=bool(tools)) if request.prompt is None else _PLAIN_TEXT
        may_be_refused = bool(request.single_call or request.only_tools)
        self.parser = ReplyParser(markup, tools, opening, hold_calls=may_be_refused)
        self.malformed = False
        self._single_call = request.single_call
        self._codec = codec
        self._stops = request.sampling.stop
        self._decoder = codec.decoder.stream()
        self._decoded = 0  # characters
        self._held = ""  # may be the start of a stop string
        self._parts: list[Part] = []

    def feed(self, tokens: Tokens) -> list[Part]:
        """Add sampled tokens, and return the parts of the reply that they settle.

        The reply ends on the token that completes a stop string in its answer. That token is kept; the string is not
        shown.
        """
        settled = len(self._parts)
        self._feed(tokens)
        return self._parts[settled:]

    def message(self) -> Message:
        return reply_of(self._parts)

    def _feed(self, tokens: Tokens) -> None:
        ids = list(tokens.ids)
        logprobs = tokens.logprobs
        if len(ids) != len(logprobs) or not math.isfinite(sum(logprobs)):
            raise EngineError(f"the engine gave {len(ids)} ids without a finite log-probability for each")
        self.weight_version = tokens.weight_version
        stop_ids = self._codec.stop_ids.intersection(ids)
        shown = min(map(ids.index, stop_ids), default=len(ids))  # how many come before a stop token
        if self._stops:
            for count, token in enumerate(ids[:shown], 1):
                self._show(self.parser.feed(self._decode([token])))
                if self.stop_string:
                    self._keep(ids, logprobs, count)
                    return self._end("stop")
        elif ids and not (stop_ids or tokens.finish):
            self._parts += self.parser.feed(self._decode(ids))
        self._keep(ids, logprobs, shown + 1)
        finish = "stop" if stop_ids else tokens.finish
        if finish:
            rest = self._codec.decode(self.ids[:-1] if stop_ids else self.ids)[self._decoded :]
            self._show(self.parser.finish(rest, cut_short=finish == "length"))
            self._release(len(self._held))
            self._end("stop" if self.stop_string else finish)

    def _show(self, parts: Sequence[Part]) -> None:
        """Pass parts on, up to the first stop string in the answer's text."""
        for part in parts:
            if not isinstance(part, Text):
                self._release(len(self._held))
                self._parts.append(part)
                continue
            self._held += part.text
            if found := [(self._held.find(stop), stop) for stop in self._stops if stop in self._held]:
                start, self.stop_string = min(found)
                self._release(start)
                self._held = ""
                return
            self._release(undecided(self._held, self._stops))

    def _release(self, length: int) -> None:
        if length:
            self._parts.append(Text(self._held[:length]))
            self._held = self._held[length:]

    def _keep(self, ids: list[int], logprobs: Sequence[float], count: int) -> None:
        self.ids += ids[:count]
        self.logprobs += logprobs[:count]

    def _decode(self, ids: list[int]) -> str:
        text = self._decoder(ids) or ""
        self._decoded += len(text)
        return text

    def _end(self, finish: FinishReason) -> None:
        self.malformed = self.parser.malformed
        calls = [at for at, part in enumerate(self._parts) if isinstance(part, ToolCall)]
        self.finish = "tool_calls" if calls and finish == "stop" else finish
        if self._single_call and len(calls) > 1:
            del self._parts[calls[0] + 1 :]
            self._end_after_first_call()

    def _end_after_first_call(self) -> None:
        """Take back the tokens after the first call, as if sampling had stopped there."""
        end = self.parser.first_call_end or 0
        count = bisect_left(range(len(self.ids)), end, key=lambda count: len(self._codec.decode(self.ids[:count])))
        del self.ids[count:], self.logprobs[count:]
        self.finish = "tool_calls"
        self.stop_string = None
        self.malformed = False
