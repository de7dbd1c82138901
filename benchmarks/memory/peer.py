"""Mem0, from the environment that `make bench-memory` builds, on its default store and on rolltap's embedder."""

import os
import sys
from pathlib import Path
from typing import Any

from rolltap.memory.models.encoder import Encoder

PACKAGES = "build/memory-peers/lib/*/site-packages"


class _Embedder:
    def __init__(self, encoder: Encoder) -> None:
        self._encoder = encoder

    def embed(self, text: str, action: str | None = None) -> Any:
        return self.embed_batch([text])[0]

    def embed_batch(self, texts: list[str], action: str | None = None) -> Any:
        return self._encoder(texts).tolist()


def mem0(folder: Path, encoder: Encoder, url: str = "http://127.0.0.1:1/v1", model: str = "reader") -> Any:
    """`url` is the model that it extracts facts with."""
    sys.path += map(str, Path().absolute().glob(PACKAGES))
    os.environ.update(MEM0_TELEMETRY="False", MEM0_DIR=str(folder), HOME=str(folder), OPENAI_API_KEY="dummy")
    from mem0 import Memory

    store = {"path": str(folder / "qdrant"), "embedding_model_dims": encoder.width}
    memory = Memory.from_config(
        {
            "vector_store": {"provider": "qdrant", "config": store},
            "llm": {"provider": "openai", "config": {"model": model, "openai_base_url": url}},
            "history_db_path": str(folder / "history.db"),
        }
    )
    memory.embedding_model = _Embedder(encoder)
    return memory
