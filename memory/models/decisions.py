"""Every decision that memory leaves to a model."""

from collections.abc import Sequence
from functools import cache
from typing import Protocol

from rolltap.memory.consolidation.passages import MAX_SENTENCES, sentences
from rolltap.memory.models.chat_judge import ChatJudge
from rolltap.memory.models.encoder import Encoder
from rolltap.memory.models.entailment import EntailmentJudge
from rolltap.memory.models.general_knowledge import GeneralKnowledge, features
from rolltap.memory.settings import EMBEDDER, MemorySettings
from rolltap.memory.store.namespace import Vector

GENERAL = 0.7  # the probability from which a question counts as one of general knowledge
REPLACES = 0.5  # the probability above which a later statement replaces an earlier one
REMEMBERED = 10_000  # verdicts

_encoder = cache(Encoder)
_entailment = cache(EntailmentJudge)


class Judge(Protocol):
    def replaces(self, pairs: Sequence[tuple[str, str]]) -> list[float]:
        """For each earlier and later statement, give the probability that the later puts the earlier out of date."""


class Models:
    def __init__(self, embedder: str, settings: MemorySettings) -> None:
        self.embed = _encoder(embedder)
        self.width = self.embed.width
        self._default_encoder = _encoder(EMBEDDER)
        self._general_knowledge = GeneralKnowledge()
        url, model = settings.judge_url, settings.judge_model
        self.judge: Judge = ChatJudge(url, model) if url and model else _entailment()
        self._verdicts: dict[int, bool] = {}  # by the hash of a pair, so that no forgotten text stays in RAM

    def replaces(self, pairs: Sequence[tuple[str, str]]) -> list[bool]:
        """Tell whether each later statement replaces its earlier one. Episodes of a group all ask the same."""
        verdicts = self._verdicts
        if new := [pair for pair in pairs if hash(pair) not in verdicts]:
            for pair, probability in zip(new, self.judge.replaces(new), strict=True):
                verdicts[hash(pair)] = probability > REPLACES
        if len(verdicts) > REMEMBERED:
            self._verdicts = {}
        return [verdicts[hash(pair)] for pair in pairs]

    def embed_passage(self, text: str) -> Vector:
        """Give a vector for the whole text and then, if it has several sentences, one for each."""
        parts = sentences(text)[:MAX_SENTENCES]
        return self.embed([text, *parts] if len(parts) > 1 else [text])

    def read_question(self, text: str) -> tuple[Vector, bool]:
        """Embed a question, and tell whether it asks for general knowledge."""
        [row] = features(self._default_encoder, [text])
        vector = row[: self.width] if self.embed is self._default_encoder else self.embed([text])[0]
        return vector, self._general_knowledge.probability(row) >= GENERAL
