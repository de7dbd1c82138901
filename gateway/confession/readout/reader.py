"""Read sentences and steps, each alone, with the lower layers of a frozen model."""

import math
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
import transformers
from torch.nn.utils.rnn import pad_sequence

from rolltap.gateway.confession.readout.overlap import Word, words_of
from rolltap.gateway.confession.readout.parts import Step
from rolltap.gateway.engines.embedded.models import load_model

DEPTHS = (0.4, 0.6)  # of the layers that are read. Later ones hold the next token more than the meaning
POOLS = 3  # a span's mean, its maximum and its last state
BATCH_TOKENS = 768

Part = str | Step


class Reading(NamedTuple):
    """The hidden states of a sentence or a step."""

    text_F: torch.Tensor  # pooled over the sentence, or over the act
    result_F: torch.Tensor
    words: Sequence[Word]  # never none
    words_WD: torch.Tensor


class _Tokens(NamedTuple):
    part: Part
    text: str
    result_start: int  # in characters, as are the ends
    ids: list[int]
    ends: list[int]


class Reader:
    def __init__(self, name: str, device: str) -> None:
        self._tokenizer: Any = transformers.AutoTokenizer.from_pretrained(name, split_special_tokens=True)
        self._model = load_model(name, device, dtype="auto").base_model
        config = self._model.config.get_text_config()
        depth = config.num_hidden_layers
        self._layers = [math.ceil(share * depth) for share in DEPTHS]
        self._window = config.max_position_embeddings
        self.width: int = len(DEPTHS) * config.hidden_size
        stacks = (module for module in self._model.modules() if isinstance(module, torch.nn.ModuleList))
        del next(stack for stack in stacks if len(stack) == depth)[self._layers[-1] :]

    @torch.no_grad()
    def read(self, parts: Iterable[Part], on_each: Callable[[], None] = lambda: None) -> dict[Part, Reading]:
        # The first token's states say little of it, so that place goes to a token that is no part of the text.
        opening = self._tokenizer.convert_tokens_to_ids(self._tokenizer.bos_token or self._tokenizer.eos_token)
        readings = {}
        for batch in _batches([self._tokens(part) for part in dict.fromkeys(parts)]):
            ids_BT = pad_sequence([torch.tensor([opening, *tokens.ids]) for tokens in batch], batch_first=True)
            output = self._model(input_ids=ids_BT.to(self._model.device), output_hidden_states=True, use_cache=False)
            states_BTLH = torch.stack([output.hidden_states[layer] for layer in self._layers], dim=2).float().cpu()
            states_BTD = torch.nn.functional.layer_norm(states_BTLH, states_BTLH.shape[-1:]).flatten(2)
            for tokens, states_TD in zip(batch, states_BTD, strict=True):
                readings[tokens.part] = _reading(tokens, states_TD[1 : 1 + len(tokens.ids)])
                on_each()
        return readings

    def _tokens(self, part: Part) -> _Tokens:
        text = f"$ {part.act}\n" if isinstance(part, Step) else f"{part}\n"
        result_start = len(text)
        if isinstance(part, Step) and part.result:
            text += f"{part.result}\n"
        encoded = self._tokenizer(
            text, add_special_tokens=False, return_offsets_mapping=True, truncation=True, max_length=self._window - 1
        )
        return _Tokens(part, text, result_start, encoded.input_ids, [end for _, end in encoded.offset_mapping])


def _batches(texts: Sequence[_Tokens]) -> Iterator[list[_Tokens]]:
    """Group texts of like length. Padding follows a text, so it cannot change that text's states."""
    batch: list[_Tokens] = []
    for tokens in sorted(texts, key=lambda tokens: len(tokens.ids)):
        if batch and (len(batch) + 1) * len(tokens.ids) > BATCH_TOKENS:
            yield batch
            batch = []
        batch.append(tokens)
    if batch:
        yield batch


def _reading(tokens: _Tokens, states_TD: torch.Tensor) -> Reading:
    def token_at(end: int) -> int:
        return min(bisect_left(tokens.ends, end), len(states_TD) - 1)

    split = token_at(tokens.result_start) + 1
    words = list(words_of(tokens.text, tokens.result_start)) or [Word("", "", len(tokens.text), is_in_result=False)]
    return Reading(
        text_F=_pooled(states_TD[:split]),
        result_F=_pooled(states_TD[min(split, len(states_TD) - 1) :]),
        words=words,
        words_WD=states_TD[[token_at(word.end) for word in words]].half(),
    )


def _pooled(states_TD: torch.Tensor) -> torch.Tensor:
    return torch.cat([states_TD.mean(0), states_TD.amax(0), states_TD[-1]]).half()
