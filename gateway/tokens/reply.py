"""Build one reply from sampled ids: decode them, watch for stop strings, and parse the text."""

import math
from bisect import bisect_left
from collections.abc import Sequence

from rolltap.gateway.engines.base import EngineError, Tokens
from rolltap.gateway.tokens.codec import Codec
from rolltap.gateway.tokens.parser import Markup, Opening, ReplyParser, undecided
from rolltap.gateway.tokens.tokenizer import stream_decoder
from rolltap.gateway.types import Part, Request, reply_of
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
        may_be_refused = bool(request.single_call or request.required_tool or request.allowed_tools)
        self.parser = ReplyParser(markup, tools, opening, hold_calls=may_be_refused)
        self.malformed = False
        self._single_call = request.single_call
        self._codec = codec
        self._stops = request.sampling.stop
        self._decoder = stream_decoder(codec.tokenizer)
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
                self._decode([token])
                if self._reached_stop():
                    self._keep(ids, logprobs, count)
                    return self._end("", "stop")
        elif ids and not (stop_ids or tokens.finish):
            self._decode(ids)
        self._keep(ids, logprobs, shown + 1)
        if stop_ids:
            return self._end(self._held + self._undecoded(self.ids[:-1]), "stop")
        if tokens.finish:
            return self._end(self._held + self._undecoded(self.ids), tokens.finish)
        self._parse(undecided(self._held, self._stops))

    def _reached_stop(self) -> bool:
        """Parse up to the first stop string in the answer. One in the reasoning, or in its markup, does not count."""
        while found := [(self._held.find(stop), stop) for stop in self._stops if stop in self._held]:
            start, stop = min(found)
            self._parse(start)
            if not (self.parser.is_reasoning or (stop.isspace() and self.parser.skips_space)):
                self.stop_string = stop
                return True
            self._parse(1)
        return False

    def _parse(self, length: int) -> None:
        self._parts += self.parser.feed(self._held[:length])
        self._held = self._held[length:]

    def _keep(self, ids: list[int], logprobs: Sequence[float], count: int) -> None:
        self.ids += ids[:count]
        self.logprobs += logprobs[:count]

    def _decode(self, ids: list[int]) -> None:
        text = self._decoder(ids) or ""
        self._decoded += len(text)
        self._held += text

    def _undecoded(self, ids: list[int]) -> str:
        return self._codec.decode(ids)[self._decoded :]

    def _end(self, text: str, finish: FinishReason) -> None:
        self._parts += self.parser.finish(text, cut_short=finish == "length")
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
