"""llama.cpp's server, through its /completion route.

Its stream leaves out every token that ends inside a UTF-8 character. A whole answer lists those tokens, though not
their probabilities. So a reply is a run of short whole answers, and a probability that is missing is asked for.
"""

import math
import os
from collections.abc import AsyncGenerator, Sequence
from typing import Any

import msgspec
from msgspec import Struct
from tokenizers import Tokenizer

from rolltap.gateway.engines.base import EngineError, Generation
from rolltap.gateway.engines.remote.base import Adapter, Finish, OutsideEngine, Piece, Served, check_counts, later_seed
from rolltap.gateway.engines.remote.connection import Link
from rolltap.gateway.engines.remote.nucleus import penalised, sampled_logprob
from rolltap.gateway.tokens.tokenizer import added_tokens

STREAMED_STEP = 8  # tokens in one answer
WHOLE_STEP = 256  # it takes no stop ids, so this bounds its work past one that it does not know
FIRST_CANDIDATES = 256
COMPARED_TOKENS = 2000
PENALTY_WINDOW = 64  # its penalties count the last tokens of prompt and reply alike. This is its own default
# The server parses each answer's text as a chat message, and fails if that is not valid UTF-8. This reads none of it.
_EMPTY_PARSER = '{"parsers": [{"type": "epsilon"}], "rules": {}, "root": 0}'


class _Candidate(Struct, gc=False):
    id: int
    logprob: float | None = None  # the model's own


class _Scored(Struct):
    id: int
    prob: float | None = None  # after the samplers
    logprob: float | None = None
    top_probs: list[_Candidate] = []
    top_logprobs: list[_Candidate] = []


class _Answer(Struct):
    tokens: list[int]
    tokens_evaluated: int
    tokens_predicted: int
    stop_type: str
    completion_probabilities: list[_Scored] = []


class _Slot(Struct):
    n_ctx: int


class _Props(Struct):
    default_generation_settings: _Slot


class _Meta(Struct):
    n_vocab: int


class _Card(Struct):
    meta: _Meta


class _Cards(Struct):
    data: tuple[_Card]


class _Text(Struct):
    content: str


class LlamaCppEngine(OutsideEngine):
    # A missing probability cannot be worked out under `repetition_penalty`, which acts on logits that it never shows.
    adjustments = ("top_k", "min_p", "frequency_penalty", "presence_penalty")

    def __init__(self, url: str, tokenizer: Tokenizer) -> None:
        super().__init__(Link("llama.cpp", url, os.environ.get("LLAMA_API_KEY")))
        self._tokenizer = tokenizer
        self._letter: int = tokenizer.encode("a", add_special_tokens=False).ids[-1]
        self._vocabulary = 0

    async def _inspect(self, model: str) -> Served:
        """Compare the server's tokens with the model's, since a GGUF file's name says little."""
        props = await self._link.fetch("/props", _Props)
        cards = await self._link.fetch("/v1/models", _Cards)
        size = cards.data[0].meta.n_vocab
        self._vocabulary = size
        plain = self._tokenizer.get_vocab_size(with_added_tokens=False)
        chosen = {*range(0, plain, plain // COMPARED_TOKENS + 1), *added_tokens(self._tokenizer)}
        texts = {token: self._tokenizer.decode([token], skip_special_tokens=False) for token in chosen if token < size}
        # The two differ in how they show leading spaces and parts of characters.
        texts = {token: text for token, text in texts.items() if text.isascii() and text.isprintable()}
        theirs = (await self._link.fetch("/detokenize", _Text, {"tokens": list(texts)})).content
        if size < plain or theirs.replace(" ", "") != "".join(texts.values()).replace(" ", ""):
            raise EngineError(f"{self} has another vocabulary than {model}. Start it with a GGUF file of that model.")
        return Served(props.default_generation_settings.n_ctx)

    async def _sample(self, generation: Generation, adapter: Adapter | None) -> AsyncGenerator[Piece, None]:
        step = STREAMED_STEP if generation.stream else WHOLE_STEP
        if generation.schema:  # a grammar starts again with each request, so the reply must take only one
            step = generation.max_tokens
        context = list(generation.prompt_ids)
        count = 0
        finish: Finish = None
        while not finish:
            rest = msgspec.structs.replace(
                generation,
                prompt_ids=context,
                max_tokens=min(step, generation.max_tokens - count),
                seed=later_seed(generation.seed, count),
            )
            answer = await self._complete(rest)
            stop = next((at + 1 for at, token in enumerate(answer.tokens) if token in generation.stop_ids), None)
            ids = answer.tokens[:stop]
            logprobs = []
            for at, logprob in enumerate(_logprobs(answer)[:stop]):
                if logprob is None:
                    logprob = await self._missing_logprob(rest, context + ids[:at], ids[at])
                logprobs.append(logprob)
            context += ids
            count += len(ids)
            if stop or answer.stop_type == "eos":
                finish = "stop"
            elif count >= generation.max_tokens or generation.schema:
                finish = "length"
            yield ids, logprobs, finish

    async def _missing_logprob(self, generation: Generation, context: list[int], token: int) -> float:
        """Make the server write a plain letter in the token's place. With it, it lists the likeliest tokens."""
        probe = Generation(context, max_tokens=1, stop_ids=frozenset(), temperature=0)
        penalises = generation.penalises and generation.temperature > 0  # at 0 the server reports the model's own
        count = self._vocabulary if penalises else FIRST_CANDIDATES  # penalties change which are likeliest
        while True:
            answer = await self._complete(probe, n_probs=count, logit_bias=[[self._letter, 1e4]])
            listed = [candidate for scored in answer.completion_probabilities for candidate in scored.top_logprobs]
            top = {candidate.id: candidate.logprob for candidate in listed if candidate.logprob is not None}
            if penalises:
                top = penalised(top, context[-PENALTY_WINDOW:], generation)
            logprob = sampled_logprob(
                top,
                len(top) if count >= self._vocabulary else self._vocabulary,  # any that are missing then are impossible
                token,
                generation.temperature,
                generation.top_p,
                top_k=generation.top_k,
                min_p=generation.min_p,
            )
            if logprob is not None:
                return logprob
            if count >= self._vocabulary:
                raise EngineError(f"{self} gave no log-probability for token {token}")
            count *= 16

    async def _complete(self, generation: Generation, **changes: Any) -> _Answer:
        async with self._link.request("/completion", _body(generation) | changes) as response:
            answer = msgspec.json.decode(await response.read_all(), type=_Answer)
        check_counts("llama.cpp", generation, len(answer.tokens), answer.tokens_evaluated, answer.tokens_predicted)
        if not answer.tokens or answer.stop_type not in ("eos", "limit"):
            raise EngineError(f"{self} stopped after {len(answer.tokens)} tokens, with {answer.stop_type!r}")
        return answer


def _body(generation: Generation) -> dict[str, Any]:
    return {
        "prompt": generation.prompt_ids,
        "n_predict": generation.max_tokens,
        "seed": -1 if generation.seed is None else generation.seed,
        "samplers": ["penalties", "temperature", "min_p", "top_k", "top_p"],  # its own order has the temperature last
        "temperature": generation.temperature,
        "top_p": generation.top_p,
        # It fills any of these that is left out from its command line.
        "top_k": generation.top_k,
        "min_p": generation.min_p,
        "frequency_penalty": generation.frequency_penalty,
        "presence_penalty": generation.presence_penalty,
        "repeat_penalty": 1.0,
        "repeat_last_n": PENALTY_WINDOW,
        "dynatemp_range": 0,
        "mirostat": 0,
        "min_keep": 1,
        "ignore_eos": False,
        "backend_sampling": False,
        "cache_prompt": True,
        "return_tokens": True,
        "chat_parser": _EMPTY_PARSER,
        "n_probs": 1,
        "post_sampling_probs": generation.temperature > 0,
        "response_fields": _Answer.__struct_fields__,
    } | ({"json_schema": msgspec.Raw(generation.schema)} if generation.schema else {})


def _logprobs(answer: _Answer) -> list[float | None]:
    """List each token's log-probability, or None where the server left it out."""
    scored = answer.completion_probabilities
    size = len(answer.tokens)
    ids = [entry.id for entry in scored]
    # Where a token repeats, it may be unclear which of them an entry is for. Matching from both ends shows that.
    earliest = _places(ids, answer.tokens)
    latest = _places(ids[::-1], answer.tokens[::-1])[::-1]
    found: list[float | None] = [None] * size
    for entry, place, from_end in zip(scored, earliest, latest, strict=True):
        # An entry with no candidates is a drafted token's, and holds a placeholder.
        if place == size - 1 - from_end and (entry.top_probs or entry.top_logprobs):
            found[place] = math.log(entry.prob) if entry.prob and entry.prob > 0 else entry.logprob
    return found


def _places(some: Sequence[int], tokens: list[int]) -> list[int]:
    places = [-1]
    for token in some:
        try:
            places.append(tokens.index(token, places[-1] + 1))
        except ValueError:
            raise EngineError(f"llama.cpp gave a probability for token {token}, which it did not sample") from None
    return places[1:]
