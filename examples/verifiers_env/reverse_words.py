"""A small taskset for Prime Intellect's verifiers. Nothing in it is particular to rolltap."""

from collections.abc import Iterator
from difflib import SequenceMatcher
from itertools import permutations

import verifiers.v1 as vf

__all__ = ["ReverseWords"]

WORDS = ("red", "fox", "sea", "oak", "sun", "map", "key", "owl")


class ReverseData(vf.TaskData):
    answer: str


class ReverseTask(vf.Task[ReverseData]):
    @vf.reward
    async def similarity(self, trace: vf.Trace) -> float:
        return SequenceMatcher(None, trace.last_reply, self.data.answer).ratio()


class ReverseWords(vf.Taskset[ReverseTask]):
    def load(self) -> Iterator[ReverseTask]:
        for words in permutations(WORDS, 3):
            prompt = f"Write these words in reverse order: {' '.join(words)}"
            yield ReverseTask(ReverseData(prompt=prompt, answer=" ".join(reversed(words))), self.config.task)
