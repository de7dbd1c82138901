"""Sentence embeddings, from a sentence-transformers model that pools by the mean or by its first token."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from huggingface_hub import snapshot_download
from huggingface_hub.utils.tqdm import disable_progress_bars
from tokenizers import Encoding, Tokenizer
from transformers import AutoModel
from transformers.utils import logging

from rolltap.memory.store import Vector
from rolltap.traces.errors import RolltapError, describe

MAX_TOKENS = 256

_FILES = ["config.json", "tokenizer.json", "model.safetensors", "1_Pooling/config.json"]
_BATCH = 64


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

    def states(self, batch: Sequence[Encoding]) -> tuple[torch.Tensor, torch.Tensor]:
        """Of the first token, and the mean of all."""
        longest, pad = max(len(item.ids) for item in batch), self.layers.config.pad_token_id or 0
        ids = torch.tensor([item.ids + [pad] * (longest - len(item.ids)) for item in batch])
        mask = torch.arange(longest) < torch.tensor([len(item.ids) for item in batch])[:, None]
        states = self.layers(input_ids=ids, attention_mask=mask.long()).last_hidden_state
        return states[:, 0], (states * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)

    @torch.inference_mode()
    def pooled(self, texts: Sequence[str] | Sequence[tuple[str, str]], first: bool) -> Vector:
        encoded = self.encoded(texts)
        order = sorted(range(len(texts)), key=lambda at: len(encoded[at].ids))
        pooled = np.zeros((len(texts), self.layers.config.hidden_size), np.float32)
        for start in range(0, len(order), _BATCH):
            places = order[start : start + _BATCH]
            pooled[places] = self.states([encoded[at] for at in places])[0 if first else 1].numpy()
        return pooled


class Encoder:
    def __init__(self, name: str) -> None:
        self._network = Network(name)
        pooling = self._network.folder / "1_Pooling/config.json"
        self._first = pooling.is_file() and bool(json.loads(pooling.read_bytes()).get("pooling_mode_cls_token"))

    def __call__(self, texts: Sequence[str]) -> Vector:
        """A row of length 1 for each."""
        vectors = self._network.pooled(texts, self._first)
        return np.asarray(vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(1e-9))


def _folder(name: str) -> Path:
    if Path(name).is_dir():
        return Path(name)
    with disable_progress_bars():
        return Path(snapshot_download(name, allow_patterns=_FILES))
