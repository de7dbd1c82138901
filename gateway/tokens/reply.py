"""Build one reply from sampled ids: decode them, watch for stop strings, and parse the text."""

import math
from collections.abc import Sequence

from rolltap.gateway.engines.base import EngineError, Tokens
from rolltap.gateway.tokens.codec import Codec
from rolltap.gateway.tokens.parser import ReplyParser, undecided
from rolltap.gateway.tokens.tokenizer import stream_decoder
from rolltap.gateway.types import Part, Request, reply_of
from rolltap.traces.types import FinishReason, Message, ToolCall


class Reply:
    def __init__(self, codec: Codec, request: Request, in_reasoning: bool) -> None:
        self.ids: list[int] = []
        self.logprobs: list[float] = []
        self.weight_version = 0
        self.finish: FinishReason | None = None
        self.stop_string: str | None = None
        tools = () if request.tool_choice == "none" else request.tools
        reasons = codec.reasons and request.prompt is None
        self.parser = ReplyParser(codec.syntax, tools, reasons, in_reasoning)
        self._codec = codec
        self._stops = request.sampling.stop
        self._decoder = stream_decoder(codec.tokenizer)
        self._decoded = 0  # characters
        self._held = ""  # may be the start of a stop string
        self._parts: list[Part] = []

    def feed(self, tokens: Tokens) -> list[Part]:
        """Add sampled tokens, and return the parts of the reply that they settle.

        The reply ends on the token that completes a stop string. That token is kept; the string is not shown.
        """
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
                found = [(self._held.find(stop), stop) for stop in self._stops if stop in self._held]
                if found:
                    self._keep(ids, logprobs, count)
                    start, self.stop_string = min(found)
                    return self._end(self._held[:start], "stop")
        elif ids and not (stop_ids or tokens.finish):
            self._decode(ids)
        self._keep(ids, logprobs, shown + 1)
        if stop_ids:
            return self._end(self._held + self._undecoded(self.ids[:-1]), "stop")
        if tokens.finish:
            return self._end(self._held + self._undecoded(self.ids), tokens.finish)
        sure = undecided(self._held, self._stops)
        parts = self.parser.feed(self._held[:sure])
        self._held = self._held[sure:]
        self._parts += parts
        return parts

    def message(self) -> Message:
        return reply_of(self._parts)

    def _keep(self, ids: list[int], logprobs: Sequence[float], count: int) -> None:
        self.ids += ids[:count]
        self.logprobs += logprobs[:count]

    def _decode(self, ids: list[int]) -> None:
        text = self._decoder(ids) or ""
        self._decoded += len(text)
        self._held += text

    def _undecoded(self, ids: list[int]) -> str:
        return self._codec.decode(ids)[self._decoded :]

    def _end(self, text: str, finish: FinishReason) -> list[Part]:
        parts = self.parser.feed(text, last=True)
        self._parts += parts
        called = any(isinstance(part, ToolCall) for part in self._parts)
        self.finish = "tool_calls" if called and finish == "stop" else finish
        return parts
