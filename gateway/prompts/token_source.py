"""Replies from an engine that takes and returns token ids."""

import json
from array import array
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from functools import partial

from msgspec.structs import replace

from rolltap.gateway.engines.base import (
    Engine,
    EngineError,
    Generation,
    Tokens,
    follows_grammars,
    require_adjustments,
    takes_arrays,
)
from rolltap.gateway.episodes.history import History, continues, message_count
from rolltap.gateway.prompts.base import Answer, Prompt
from rolltap.gateway.prompts.completions import raw_prompt
from rolltap.gateway.recall.injection import quoted
from rolltap.gateway.tokens.codec import Codec
from rolltap.gateway.tokens.grammar import reply_grammar
from rolltap.gateway.tokens.off_loop import characters_in, encoded
from rolltap.gateway.tokens.parser import Opening
from rolltap.gateway.tokens.prompt_text import schema_prompt
from rolltap.gateway.tokens.reply import Reply
from rolltap.gateway.types import ContextOverflow, Part, Request, RequestError
from rolltap.traces.samples import shared_length
from rolltap.traces.types import Call, Message, Sampling

# Each dialect's name for `single_call` and `allowed_tools`.
_HONOURED = (
    "parallel_tool_calls",
    "tool_choice.allowed_tools",
    "tool_choice.disable_parallel_tool_use",
    "toolConfig.functionCallingConfig.allowedFunctionNames",
)

_ROUNDING = 2e-3  # how far above 0 the log-probability of a certain token may come out


class SampledSource:
    def __init__(self, codec: Codec, engine: Engine) -> None:
        self._codec = codec
        self._engine = engine

    @property
    def context_window(self) -> int:
        return self._engine.context_window

    async def prompt(self, draft: Call, request: Request, hashes: Sequence[str], history: History) -> Prompt:
        """Build a prompt. A request that continues a call gets that call's own ids, and only the rest is encoded."""
        codec = self._codec
        draft = self._admitted(draft, request)
        if request.prompt is not None:
            quote = request.quotes[0][1] if request.quotes else ""
            return await raw_prompt(draft, request.prompt, quote, history, codec, self.context_window)
        draft = history.place(replace(draft, template_hash=codec.template_hash), request, hashes)
        parent = history.calls.get(draft.parent_id or "")
        earlier = history.ids.of(parent.call_id) if parent else array("I")
        shown = quoted(request)
        ids: Sequence[int]
        if parent and continues(draft):
            seen = message_count(parent) + 1
            shared = len(earlier)
            if request.response_schema == parent.response_schema:  # the prompt has shown it
                shown = replace(shown, response_schema=None)
            elif request.response_schema:
                draft = replace(draft, added=(Message("system", schema_prompt(request.response_schema)),))
            extend = partial(codec.extend, shown, seen, earlier, self.context_window)
            new_ids = await encoded(extend, characters_in(shown.messages[seen:]))
            ids = earlier + array("I", new_ids)
        else:
            characters = characters_in(shown.messages)
            characters += sum(len(tool.description or "") + len(tool.parameters or "") for tool in shown.tools)
            ids = await encoded(partial(codec.render, shown, self.context_window), characters)
            draft = replace(draft, added=codec.text.added(request))
            shared = min(shared_length(ids, earlier), history.ids.prompt_length(parent.call_id)) if parent else 0
            new_ids = ids[shared:]
        draft = replace(draft, shared_tokens=shared, prompt_ids=tuple(new_ids), prompt_tokens=len(ids))
        return Prompt(draft, ids)

    def completed(self, sampling: Sampling, prompt: Prompt) -> Sampling:
        require_adjustments(sampling, self._engine)
        room = self.context_window - len(prompt.ids)
        if room < 1:
            raise ContextOverflow(len(prompt.ids), self.context_window)
        return replace(
            sampling,
            temperature=1.0 if sampling.temperature is None else sampling.temperature,
            top_p=1.0 if sampling.top_p is None else sampling.top_p,
            max_tokens=min(room, sampling.max_tokens or room),
        )

    def answer(self, request: Request, prompt: Prompt) -> Answer:
        draft = prompt.draft
        sampling = draft.sampling
        assert sampling.max_tokens and sampling.temperature is not None and sampling.top_p is not None
        if (request.constraint or request.form) and follows_grammars(self._engine):
            draft = replace(draft, grammar=reply_grammar(request, self._codec, prompt.ids))
        may_call = bool(request.tools) and request.tool_choice != "none"
        # A reply that is held to a schema alone could neither call a tool nor write its family's markup.
        by_schema = self._engine.follows_schemas and not (draft.grammar or may_call or self._codec.family.answer_open)
        schema = draft.response_schema if by_schema else None
        opening: Opening = "answer"
        if request.prompt is None and self._codec.opens_reasoning(prompt.ids):
            opening = "json_or_reasoning" if schema else "reasoning"  # a server may apply it only after the reasoning
        generation = Generation(
            prompt_ids=prompt.ids if takes_arrays(self._engine) else list(prompt.ids),
            max_tokens=sampling.max_tokens,
            stop_ids=self._codec.stop_ids,
            temperature=sampling.temperature,
            top_p=sampling.top_p,
            seed=sampling.seed,
            schema=schema,
            episode_id=draft.episode_id,
            weight_version=draft.weight_version,
            stream=request.stream or bool(sampling.stop),  # stop strings are found here, not by the engine
            coalesce=not sampling.stop,  # any token might end the reply
            grammar=draft.grammar,
            **sampling.adjustments,
        )
        reply = Reply(self._codec, request, opening)
        return _Sampled(draft, request, self._engine, generation, reply, vocabulary=self._codec.logits)

    async def count(self, draft: Call, request: Request, hashes: Sequence[str], history: History) -> int:
        try:
            return len((await self.prompt(draft, request, hashes, history)).ids)
        except ContextOverflow as overflow:
            return overflow.tokens

    def _admitted(self, draft: Call, request: Request) -> Call:
        """Refuse what this model cannot take, and note in the draft what it will ignore."""
        if any(message.images for message in request.messages):
            reason = "this request holds an image, and only a hosted model (--engine-kind litellm) can be shown one"
            raise RequestError("invalid", reason, "messages")
        ignored = [name for name in self._codec.text.ignored(request) if name not in _HONOURED]
        return replace(
            draft,
            ignored=tuple(dict.fromkeys(ignored)),
            response_schema=request.response_schema,
            template_options=self._codec.text.options(request),
            tokenizer_hash=self._codec.tokenizer_hash,
        )


def _require_possible(tokens: Tokens, vocabulary: int) -> None:
    """Refuse what this model's sampler cannot have given, so that it is never trained on."""
    if tokens.ids and not 0 <= min(tokens.ids) <= max(tokens.ids) < vocabulary:
        raise EngineError(f"the engine gave an id outside the vocabulary of {vocabulary}. Does it serve another model?")
    if max(tokens.logprobs, default=0) > _ROUNDING:
        raise EngineError("the engine gave a log-probability above 0. Is it set to return logits?")


def _require_honoured(request: Request, reply: Message, was_cut: bool) -> None:
    """Refuse a reply that the engine did not hold to its request, and that does not fit it."""
    allowed = request.only_tools
    others = [call.name for call in reply.tool_calls if allowed and call.name not in allowed]
    if others:
        raise RequestError("invalid", f"the model called {others[0]}, which tool_choice rules out", "tool_choice")
    if was_cut:
        return
    remedy = "and this engine cannot force it to. The embedded engine and vLLM can"
    if request.forces_tool and not reply.tool_calls:
        raise RequestError("invalid", f"the model did not call a tool, {remedy}", "tool_choice")
    if request.response_schema and not reply.tool_calls:
        try:
            json.loads(reply.content)
        except (ValueError, RecursionError):
            raise RequestError("invalid", f"the model did not answer in JSON, {remedy}", "response_schema") from None


class _Sampled:
    def __init__(
        self, draft: Call, request: Request, engine: Engine, generation: Generation, reply: Reply, vocabulary: int
    ) -> None:
        self._draft = draft
        self._request = request
        self._engine = engine
        self._generation = generation
        self._reply = reply
        self._vocabulary = vocabulary

    async def parts(self) -> AsyncGenerator[Sequence[Part], None]:
        async with aclosing(self._engine.generate(self._generation)) as stream:
            async for tokens in stream:
                _require_possible(tokens, self._vocabulary)
                parts = self._reply.feed(tokens)
                if self._reply.finish:
                    break
                yield parts
            else:
                raise EngineError(f"the engine's reply broke off after {len(self._reply.ids)} tokens")
        request = self._request
        if (request.constraint or request.allowed_tools) and not (self._generation.grammar or self._generation.schema):
            was_cut = self._reply.finish == "length" or self._reply.stop_string is not None
            try:
                _require_honoured(request, self._reply.message(), was_cut)
            except RequestError:
                yield ()  # the call has begun, so it is recorded
                raise
        yield parts

    def row(self) -> Call:
        reply = self._reply
        return replace(
            self._draft,
            sampled_ids=tuple(reply.ids),
            logprobs=tuple(reply.logprobs),
            completion_tokens=len(reply.ids),
            weight_version=reply.weight_version if reply.ids else self._draft.weight_version,
            reply=reply.message(),
            finish_reason=reply.finish,
            stop_string=reply.stop_string,
            malformed=reply.malformed,
        )
