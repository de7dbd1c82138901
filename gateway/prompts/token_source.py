"""Replies from an engine that takes and returns token ids."""

from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from functools import partial

from msgspec.structs import replace

from rolltap.gateway.engines.base import Engine, EngineError, Generation, Tokens, follows_grammars, require_adjustments
from rolltap.gateway.episodes.history import History, continues, message_count
from rolltap.gateway.prompts.base import Answer, Prompt
from rolltap.gateway.prompts.completions import raw_prompt
from rolltap.gateway.recall.injection import quoted
from rolltap.gateway.tokens.codec import Codec
from rolltap.gateway.tokens.grammar import reply_grammar
from rolltap.gateway.tokens.off_loop import characters_in, encoded
from rolltap.gateway.tokens.reply import Reply
from rolltap.gateway.types import ContextOverflow, Part, Request, RequestError
from rolltap.traces.samples import shared_length
from rolltap.traces.types import Call, Sampling

# Each dialect's name for `single_call` and `allowed_tools`.
_ENFORCED_BY_GRAMMAR = (
    "parallel_tool_calls",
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
        earlier = history.ids.of(parent.call_id) if parent else []
        shown = quoted(request)
        if parent and continues(draft):
            seen = message_count(parent) + 1
            shared = len(earlier)
            extend = partial(codec.extend, shown, seen, earlier[-1], self.context_window)
            ids = earlier + await encoded(extend, characters_in(shown.messages[seen:]))
        else:
            characters = characters_in(shown.messages)
            characters += sum(len(tool.description or "") + len(tool.parameters or "") for tool in shown.tools)
            ids = await encoded(partial(codec.render, shown, self.context_window), characters)
            draft = replace(draft, added=codec.added(request))
            shared = min(shared_length(ids, earlier), history.ids.prompt_length(parent.call_id)) if parent else 0
        draft = replace(draft, shared_tokens=shared, prompt_ids=tuple(ids[shared:]), prompt_tokens=len(ids))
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
        reasoning = request.prompt is None and self._codec.opens_reasoning(prompt.ids)
        if (request.constraint or request.form) and follows_grammars(self._engine):
            draft = replace(draft, grammar=reply_grammar(request, self._codec, prompt.ids))
        elif draft.response_schema:
            reasoning = False  # the engine holds the whole reply to the schema
        generation = Generation(
            prompt_ids=prompt.ids,
            max_tokens=sampling.max_tokens,
            stop_ids=self._codec.stop_ids,
            temperature=sampling.temperature,
            top_p=sampling.top_p,
            seed=sampling.seed,
            schema=None if draft.grammar else draft.response_schema,
            episode_id=draft.episode_id,
            stream=request.stream or bool(sampling.stop),  # stop strings are found here, not by the engine
            grammar=draft.grammar,
            **sampling.adjustments,
        )
        reply = Reply(self._codec, request, in_reasoning=reasoning)
        return _Sampled(draft, self._engine, generation, reply, vocabulary=self._codec.logits)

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
        options, unread = self._codec.options(request)
        ignored = [*self._codec.ignored(request), *unread]
        by_grammar = follows_grammars(self._engine)
        if (request.tool_choice == "required" or request.required_tool) and not (by_grammar and request.tools):
            ignored.append("tool_choice")
        if by_grammar and request.constraint:
            ignored = [name for name in ignored if name not in _ENFORCED_BY_GRAMMAR]
        # A reply that is held to a schema alone could not call a tool.
        may_call = bool(request.tools) and request.tool_choice != "none"
        can_hold = by_grammar or (self._engine.follows_schemas and not may_call)
        if request.response_schema and not can_hold:
            ignored.append("response_schema")
        return replace(
            draft,
            ignored=tuple(dict.fromkeys(ignored)),
            response_schema=request.response_schema if can_hold else None,
            template_options=options,
            tokenizer_hash=self._codec.tokenizer_hash,
        )


def _require_possible(tokens: Tokens, vocabulary: int) -> None:
    """Refuse what this model's sampler cannot have given, so that it is never trained on."""
    if tokens.ids and not 0 <= min(tokens.ids) <= max(tokens.ids) < vocabulary:
        raise EngineError(f"the engine gave an id outside the vocabulary of {vocabulary}. Does it serve another model?")
    if max(tokens.logprobs, default=0) > _ROUNDING:
        raise EngineError("the engine gave a log-probability above 0. Is it set to return logits?")


class _Sampled:
    def __init__(self, draft: Call, engine: Engine, generation: Generation, reply: Reply, vocabulary: int) -> None:
        self._draft = draft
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
        yield parts

    def row(self) -> Call:
        reply = self._reply
        return replace(
            self._draft,
            sampled_ids=tuple(reply.ids),
            logprobs=tuple(reply.logprobs),
            completion_tokens=len(reply.ids),
            weight_version=reply.weight_version,
            reply=reply.message(),
            finish_reason=reply.finish,
            stop_string=reply.stop_string,
            malformed=reply.parser.malformed,
        )
