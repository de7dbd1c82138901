"""Sentence embeddings, from a sentence-transformers model that pools by the mean or by its first token."""

import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from huggingface_hub import snapshot_download
from huggingface_hub.utils.tqdm import disable_progress_bars
from tokenizers import Encoding, Tokenizer
from transformers import AutoModel
from transformers.utils import logging

from rolltap.core.errors import RolltapError, describe
from rolltap.memory.models.half_linear import halve_linear_layers
from rolltap.memory.store.namespace import Vector

MAX_TOKENS = 256

Pool = Callable[[Sequence[torch.Tensor], torch.Tensor], torch.Tensor]

_FILES = ["config.json", "tokenizer.json", "model.safetensors", "1_Pooling/config.json"]
_BATCH = 32


class Network:
    """An encoder's layers, without a head, on the CPU: a GPU's memory is the policy's."""

    def __init__(self, name: str) -> None:
        verbosity = logging.get_verbosity()
        try:
            logging.disable_progress_bar()
            logging.set_verbosity_error()  # it would list the head's weights as unused
            self.folder = _folder(name)
            self._tokenizer = Tokenizer.from_file(str(self.folder / "tokenizer.json"))
            self.layers: Any = AutoModel.from_pretrained(self.folder, dtype=torch.float32).eval()
        except Exception as error:
            raise RolltapError(f"memory's model {name!r} does not load ({describe(error)[:160]})") from error
        finally:
            logging.set_verbosity(verbosity)
        self._tokenizer.no_padding()
        self._tokenizer.enable_truncation(MAX_TOKENS)

    def encoded(self, texts: Sequence[str] | Sequence[tuple[str, str]]) -> list[Encoding]:
        return [self._tokenizer.encode(*([text] if isinstance(text, str) else text)) for text in texts]

    def states(self, batch: Sequence[Encoding]) -> tuple[Sequence[torch.Tensor], torch.Tensor]:
        """Every layer's, and which tokens are not padding."""
        longest, pad = max(len(item.ids) for item in batch), self.layers.config.pad_token_id or 0
        ids = torch.tensor([item.ids + [pad] * (longest - len(item.ids)) for item in batch])
        mask = torch.arange(longest) < torch.tensor([len(item.ids) for item in batch])[:, None]
        return self.layers(input_ids=ids, attention_mask=mask.long(), output_hidden_states=True).hidden_states, mask

    @torch.inference_mode()
    def pooled(self, texts: Sequence[str] | Sequence[tuple[str, str]], pool: Pool) -> Vector:
        """A row for each text, of which there must be one at least."""
        encoded = self.encoded(texts)
        order = sorted(range(len(texts)), key=lambda at: len(encoded[at].ids))
        batches = ([encoded[at] for at in order[start : start + _BATCH]] for start in range(0, len(order), _BATCH))
        return np.asarray(torch.cat([pool(*self.states(batch)) for batch in batches]).numpy()[np.argsort(order)])


def mean(states: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    return (states * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)


class Encoder:
    def __init__(self, name: str) -> None:
        self.network = Network(name)
        if self.network.layers.config.model_type == "bert":  # some others read their layers' weights themselves
            halve_linear_layers(self.network.layers)
        self.width: int = self.network.layers.config.hidden_size
        pooling = self.network.folder / "1_Pooling/config.json"
        self._first = pooling.is_file() and bool(json.loads(pooling.read_bytes()).get("pooling_mode_cls_token"))

    def __call__(self, texts: Sequence[str]) -> Vector:
        """A row of length 1 for each."""
        return self.network.pooled(texts, self.embedding) if texts else np.zeros((0, self.width), np.float32)

    def embedding(self, layers: Sequence[torch.Tensor], mask: torch.Tensor) -> torch.Tensor:
        return torch.nn.functional.normalize(layers[-1][:, 0] if self._first else mean(layers[-1], mask))


def _folder(name: str) -> Path:
    if Path(name).is_dir():
        return Path(name)
    with disable_progress_bars():
        return Path(snapshot_download(name, allow_patterns=_FILES))
