"""Every decision that memory leaves to a model."""

from collections.abc import Sequence
from functools import cache
from typing import Protocol

from rolltap.memory.models.chat_judge import ChatJudge
from rolltap.memory.models.classifiers import Heads, features
from rolltap.memory.models.encoder import Encoder
from rolltap.memory.models.entailment import EntailmentJudge
from rolltap.memory.settings import EMBEDDER, MemorySettings
from rolltap.memory.store.namespace import Vector
from rolltap.memory.types import Kind, Relation, View

PASSING = 0.8  # how sure it must be that a sentence will not last. To keep one too many costs less than to lose one

CLAIM = 0.7  # and that one is about the world at large, since a call is not shown those
CORRECTED_CLAIM = 0.15  # the same, once a reply has said that it is wrong
GENERAL = 0.7  # and that a question is, since it is not shown what the user let fall in conversation
BARE = 4  # words, up to which a sentence that reports a change needs the next: "Changed jobs. Started at Adyen."
COMMON = 2200  # the default embedder's vocabulary lists words by frequency, and the commonest 200 end here

_VIEWS: tuple[View, ...] = ("present", "past", "change")
_encoder = cache(Encoder)
_entailment = cache(EntailmentJudge)


class Judge(Protocol):
    def relate(self, pairs: Sequence[tuple[str, str]]) -> list[tuple[Relation, float]]:
        """Of each later statement to its earlier one, with its probability."""

    def corrects(self, pairs: Sequence[tuple[str, str]]) -> list[bool]:
        """Whether each reply says that its statement is wrong."""


class Models:
    def __init__(self, embedder: str, settings: MemorySettings) -> None:
        self.embed, self._reader, self._heads = _encoder(embedder), _encoder(EMBEDDER), Heads()
        self.width = self.embed.width
        url, model = settings.judge_url, settings.judge_model
        self.judge: Judge = ChatJudge(url, model) if url and model else _entailment()

    def lasting(self, sentences: Sequence[str]) -> list[tuple[str, Kind, Vector]]:
        """Those that state something, and are not a request, a question or small talk."""
        joined = list[str]()
        for text in sentences:
            bare = joined and len(joined[-1].split()) <= BARE and self.reports_change(joined[-1])
            joined.append(f"{joined.pop()} {text}" if bare and not text.endswith("?") else text)
        read = [(text, self._heads.chances("kind", row), vector) for text, row, vector in self._read(joined)]
        return [(text, _kind(chances), vector) for text, chances, vector in read if chances["none"] < PASSING]

    def statement(self, text: str) -> tuple[Kind, Vector]:
        ((_, row, vector),) = self._read([text])
        return _kind(self._heads.chances("kind", row)), vector

    def corrected_kind(self, text: str) -> Kind:
        return _kind(self._heads.chances("kind", features(self._reader, [text])[0][0]), CORRECTED_CLAIM)

    def asking(self, text: str) -> tuple[Vector, View, bool]:
        """The last is whether it asks for general knowledge."""
        ((_, row, vector),) = self._read([text])
        view = max(_VIEWS, key=self._heads.chances("view", row).__getitem__)
        return vector, view, self._heads.chances("about", row)["world"] >= GENERAL

    def reports_change(self, text: str) -> bool:
        return self._heads.chances("change", features(self._reader, [text])[0][0])["yes"] >= 0.5

    def is_common(self, word: str) -> bool:
        return not word.isdigit() and (self._reader.network.rank(word) or COMMON) < COMMON

    def _read(self, texts: Sequence[str]) -> list[tuple[str, Vector, Vector]]:
        if not texts:
            return []
        rows, vectors = features(self._reader, texts)
        return list(zip(texts, rows, vectors if self.embed is self._reader else self.embed(texts), strict=True))


def _kind(chances: dict[str, float], claim: float = CLAIM) -> Kind:
    if chances["claim"] >= claim:
        return "claim"
    return "fact" if chances["fact"] >= chances["preference"] else "preference"
