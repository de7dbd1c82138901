"""The model that answers, and how its answers are marked."""

import random
import re
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import msgspec

from rolltap.core.chat_client import Chat, Messages, Reply

KEY_VARIABLE = "ROLLTAP_MEMORY_READER_KEY"
SYSTEM = "You are a helpful assistant. Answer in one short sentence."
MAX_TOKENS = 40

T = TypeVar("T")


class Reader:
    """Answers prompts. It samples greedily, so a prompt is sent once, however many strategies make it."""

    def __init__(self, url: str, model: str, concurrency: int, questions: int | None = None) -> None:
        self._chat = Chat(url, model, key_variable=KEY_VARIABLE, seconds=600)
        self._concurrency = concurrency
        self._questions = questions
        self._answers: dict[bytes, Reply] = {}

    def sample(self, questions: Sequence[T]) -> list[T]:
        """Draw as many questions as it was told to answer, and keep their order."""
        if self._questions is None or self._questions >= len(questions):
            return list(questions)
        drawn = random.Random(0).sample(range(len(questions)), self._questions)
        return [questions[index] for index in sorted(drawn)]

    def answers(self, prompts: Sequence[Messages]) -> list[Reply]:
        keys = [msgspec.json.encode(prompt) for prompt in prompts]
        new = {key: prompt for key, prompt in zip(keys, prompts, strict=True) if key not in self._answers}
        with ThreadPoolExecutor(self._concurrency) as pool:
            self._answers.update(zip(new, pool.map(self._ask, new.values()), strict=True))
        return [self._answers[key] for key in keys]

    def _ask(self, prompt: Messages) -> Reply:
        return self._chat.ask([{"role": "system", "content": SYSTEM}, *prompt], temperature=0, max_tokens=MAX_TOKENS)


def dialogue(*texts: str) -> Messages:
    """Build messages from texts that are the user's and the assistant's in turn."""
    return [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(texts)]


def first_named(text: str, names: Iterable[str]) -> str | None:
    """Find which name comes first in `text`, as a whole word in either case. Of two at one place, the longer wins."""
    found = []
    for name in names:
        if match := re.search(rf"(?<!\w){re.escape(name)}(?!\w)", text, re.IGNORECASE):
            found.append((match.start(), -len(name), name))
    return min(found)[2] if found else None
