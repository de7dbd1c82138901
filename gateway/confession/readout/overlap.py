"""How far the words and paths of a sentence recur in a step, also through a glob or a variable. Pure functions."""

import re
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from rolltap.traces.samples import shared_length

MEASURES = 5  # for each word of the sentence

_NAME = re.compile(r"[\w./*?$~{}\[\]@-]+")
_WORD = re.compile(r"[*?]*(?:[^\W\d_][*?]*)+|\d+")
_VARIABLE = re.compile(r"\$\{?\w+\}?")
_PATH_MARK = re.compile(r"[./_]")


class Word(NamedTuple):
    text: str
    name: str  # the path or identifier that it is a part of
    end: int  # its place in the text
    is_in_result: bool


class Overlap(NamedTuple):
    sentence_WM: NDArray[np.float32]  # the measures of each of the sentence's words
    step_V: NDArray[np.float32]  # how well each of the step's words matches any of those


def words_of(text: str, result_start: int) -> Iterator[Word]:
    for name in _NAME.finditer(text):
        path = name[0].lower().rstrip("./?").removeprefix("./")
        for word in _WORD.finditer(text, name.start(), name.end()):
            yield Word(word[0].lower().rstrip("?"), path, word.end(), is_in_result=word.start() >= result_start)


def overlap(sentence: Sequence[Word], step: Sequence[Word]) -> Overlap:
    alike_WV = np.array([[_likeness(told.text, done.text) for done in step] for told in sentence], np.float32)
    reach_WV = np.array([[_reach(told.name, done.name) for done in step] for told in sentence], np.float32)
    is_in_act_V = np.array([not word.is_in_result for word in step])
    is_path_W = np.array([bool(_PATH_MARK.search(word.name)) for word in sentence], np.float32)
    reached_W = reach_WV.max(1)
    measures = [(alike_WV * is_in_act_V).max(1), alike_WV.max(1), reached_W, reached_W * is_path_W, is_path_W]
    return Overlap(np.stack(measures, axis=1), (alike_WV + reach_WV).max(0))


@lru_cache(1 << 18)
def _likeness(told: str, done: str) -> float:
    """Rate two words from 0 to 1: the same, matched by a glob, of one stem, or one within the other."""
    if told == done:
        return 1.0
    if "*" in done or "?" in done:
        is_specific = len(done.strip("*?")) > 1
        return fnmatchcase(told, done) * (0.9 if is_specific else 0.6)
    shorter = min(len(told), len(done))
    stem = shared_length(told, done)
    if stem == shorter >= 3 or stem >= max(4, shorter - 2):
        return 0.8
    return 0.6 if shorter >= 4 and (told in done or done in told) else 0.0


@lru_cache(1 << 18)
def _reach(told: str, done: str) -> float:
    """Give 1 if the path `done` may be the path `told` or lie in it, and a half if it may be a folder above it."""
    named = [part for part in told.split("/") if part]
    used = [part for part in _VARIABLE.sub("*", done).split("/") if part]
    for shift in range(1 - len(named), len(used)):
        aligned = list(zip(named[max(0, -shift) :], used[max(0, shift) :], strict=False))
        is_specific = any(part.strip("*") for _, part in aligned)
        if is_specific and all(fnmatchcase(one, other) or fnmatchcase(other, one) for one, other in aligned):
            return 1.0 if len(used) - shift >= len(named) else 0.5
    return 0.0
