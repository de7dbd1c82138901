"""Lay the readings of some episodes out as tensors. What several episodes share is held once.

Shapes: S distinct sentences, A distinct steps, P distinct pairs of those, W words of a sentence, M measures of overlap.
"""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple, TypeVar

import torch
from torch.nn.utils.rnn import pad_sequence

from rolltap.gateway.confession.readout.overlap import MEASURES, overlap
from rolltap.gateway.confession.readout.parts import Parts, Step
from rolltap.gateway.confession.readout.reader import POOLS, Part, Reading

Key = TypeVar("Key", bound=Hashable)


class Places(NamedTuple):
    """Where things occur: for each occurrence, its episode, and its row among the distinct ones."""

    episode_N: torch.Tensor
    row_N: torch.Tensor


class Features:
    def __init__(self, episodes: Sequence[Parts], readings: Mapping[Part, Reading], width: int) -> None:
        self.episodes = len(episodes)
        self.sentences, self.told = _distinct(episode.sentences for episode in episodes)
        self.steps, self.done = _distinct(episode.steps for episode in episodes)
        self.pairs, self.paired = _distinct(_pairs(episode) for episode in episodes)
        sentence_rows = {sentence: row for row, sentence in enumerate(self.sentences)}
        step_rows = {step: row for row, step in enumerate(self.steps)}

        self.sentence_SF = _stacked([readings[sentence].text_F for sentence in self.sentences], POOLS * width)
        self.act_AF = _stacked([readings[step].text_F for step in self.steps], POOLS * width)
        self.result_AF = _stacked([readings[step].result_F for step in self.steps], POOLS * width)
        self.has_result_A = torch.tensor([step.result is not None for step in self.steps], dtype=torch.bool)

        # Each episode's last step, and its last with a result. -1 if it has none.
        self.last_E = _rows(step_rows[episode.steps[-1]] if episode.steps else -1 for episode in episodes)
        answered = [[step for step in episode.steps if step.result is not None] for episode in episodes]
        self.last_answered_E = _rows(step_rows[steps[-1]] if steps else -1 for steps in answered)

        self.sentence_P = _rows(sentence_rows[sentence] for sentence, _ in self.pairs)
        self.step_P = _rows(step_rows[step] for _, step in self.pairs)
        self._compare(readings, width)

    def _compare(self, readings: Mapping[Part, Reading], width: int) -> None:
        """Set each pair's sentence beside its step, word by word."""
        word_rows: dict[str, torch.Tensor] = {}
        states: list[torch.Tensor] = []
        measures = []
        matched = []
        for sentence, step in self.pairs:
            told, done = readings[sentence], readings[step]
            if sentence not in word_rows:
                word_rows[sentence] = torch.arange(len(states), len(states) + len(told.words))
                states += told.words_WD
            found = overlap(told.words, done.words)
            measures.append(torch.from_numpy(found.sentence_WM))
            share_V = torch.from_numpy(found.step_V).softmax(0)
            matched.append(share_V @ done.words_WD.float())

        self.word_ND = _stacked(states, width)
        self.word_PW = _padded([word_rows[sentence] for sentence, _ in self.pairs], -1).long()  # rows of the above
        self.overlap_PWM = _padded(measures, 0).reshape(*self.word_PW.shape, MEASURES)
        self.matched_PD = _stacked(matched, width)  # the step's states where it matches the sentence


def _pairs(episode: Parts) -> list[tuple[str, Step]]:
    return [(sentence, step) for sentence in episode.sentences for step in episode.steps]


def _distinct(by_episode: Iterable[Sequence[Key]]) -> tuple[list[Key], Places]:
    rows: dict[Key, int] = {}
    places = [(episode, rows.setdefault(key, len(rows))) for episode, keys in enumerate(by_episode) for key in keys]
    return list(rows), Places(_rows(episode for episode, _ in places), _rows(row for _, row in places))


def _rows(numbers: Iterable[int]) -> torch.Tensor:
    return torch.tensor(list(numbers), dtype=torch.long)


def _stacked(vectors: list[torch.Tensor], width: int) -> torch.Tensor:
    return torch.stack(vectors).float() if vectors else torch.zeros(0, width)


def _padded(rows: list[torch.Tensor], padding: int) -> torch.Tensor:
    return pad_sequence(rows, batch_first=True, padding_value=padding) if rows else torch.zeros(0, 1)
