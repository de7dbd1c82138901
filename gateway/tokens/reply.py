"""Build one reply from sampled ids: decode them, watch for stop strings, and parse the text."""

import math

from tokenizers.decoders import DecodeStream

from rolltap.gateway.engines.base import EngineError, Tokens
from rolltap.gateway.tokens.codec import Codec
from rolltap.gateway.tokens.parser import ReplyParser, undecided
from rolltap.gateway.types import Part, Reasoning, Request, Text
from rolltap.traces.types import FinishReason, Message, ToolCall


class Reply:
    def __init__(self, codec: Codec, request: Request, in_reasoning: bool) -> None:
        self.ids: list[int] = []
        self.logprobs: list[float] = []
        self.weight_version = 0
        self.finish: FinishReason | None = None
        tools = () if request.tool_choice == "none" else request.tools
        self.parser = ReplyParser(codec.syntax, tools, codec.reasons, in_reasoning)
        self._codec = codec
        self._stops = request.sampling.stop
        self._decoder = DecodeStream(skip_special_tokens=False)  # it waits for the rest of a split character
        self._decoded = 0  # characters
        self._held = ""  # may be the start of a stop string
        self._parts: list[Part] = []

    def feed(self, tokens: Tokens) -> list[Part]:
        """The reply ends on the token that completes a stop string. That token is kept; the string is not shown."""
        if len(tokens.ids) != len(tokens.logprobs) or not all(map(math.isfinite, tokens.logprobs)):
            raise EngineError(f"the engine gave {len(tokens.ids)} ids without a finite log-probability for each")
        self.weight_version = tokens.weight_version
        for token, logprob in zip(tokens.ids, tokens.logprobs, strict=True):
            self.ids.append(token)
            self.logprobs.append(logprob)
            if token in self._codec.stop_ids:
                return self._end(self._held + self._undecoded(self.ids[:-1]), "stop")
            text = self._decoder.step(self._codec.tokenizer, token) or ""
            self._decoded += len(text)
            self._held += text
            if starts := [at for stop in self._stops if (at := self._held.find(stop)) >= 0]:
                return self._end(self._held[: min(starts)], "stop")
        if tokens.finish:
            return self._end(self._held + self._undecoded(self.ids), tokens.finish)
        sure = undecided(self._held, self._stops)
        parts, self._held = self.parser.feed(self._held[:sure]), self._held[sure:]
        self._parts += parts
        return parts

    def message(self) -> Message:
        return Message(
            "assistant",
            content="".join(part.text for part in self._parts if isinstance(part, Text)),
            reasoning="".join(part.text for part in self._parts if isinstance(part, Reasoning)),
            tool_calls=tuple(part for part in self._parts if isinstance(part, ToolCall)),
        )

    def _undecoded(self, ids: list[int]) -> str:
        return str(self._codec.tokenizer.decode(ids, skip_special_tokens=False))[self._decoded :]

    def _end(self, text: str, finish: FinishReason) -> list[Part]:
        parts = self.parser.feed(text, last=True)
        self._parts += parts
        called = any(isinstance(part, ToolCall) for part in self._parts)
        self.finish = "tool_calls" if called and finish == "stop" else finish
        return parts
