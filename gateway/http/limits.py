"""Limits on the calls in flight and on their bodies. Each episode has a share, so that one agent cannot take all."""

import math
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from rolltap.gateway.types import RequestError

MAX_BODY_BYTES = 32 << 20
MAX_BYTES = 512 << 20
MAX_EPISODE_BYTES = 128 << 20
MAX_EPISODE_CALLS = 512
RETRY_SECONDS = 60  # within which a client that was turned away comes back
TOO_LARGE = f"the body is larger than {MAX_BODY_BYTES >> 20} MiB"


class Limits:
    def __init__(self, max_calls: int) -> None:
        self.calls = 0
        self._max_calls = max_calls
        self._bytes = 0
        self._calls_of: Counter[str | None] = Counter()
        self._bytes_of: Counter[str | None] = Counter()
        self._refused_at = -math.inf

    @property
    def refused_lately(self) -> bool:
        return time.monotonic() - self._refused_at < RETRY_SECONDS

    @contextmanager
    def admitted(self, episode_id: str | None) -> Iterator[bytearray]:
        """Gives an empty body, to be filled by `receive`."""
        if self.calls >= self._max_calls:
            raise self._busy(f"the gateway is at its limit of {self._max_calls} calls in flight")
        if episode_id and self._calls_of[episode_id] >= MAX_EPISODE_CALLS:
            raise self._busy(f"this episode is at its limit of {MAX_EPISODE_CALLS} calls in flight")
        self.calls += 1
        self._calls_of[episode_id] += 1
        body = bytearray()
        try:
            yield body
        finally:
            self.calls -= 1
            self._bytes -= len(body)
            self._calls_of[episode_id] -= 1
            self._bytes_of[episode_id] -= len(body)
            if not self._calls_of[episode_id]:
                del self._calls_of[episode_id], self._bytes_of[episode_id]

    def receive(self, episode_id: str | None, body: bytearray, data: bytes) -> None:
        """Bytes count as they arrive, so that uploads that overlap cannot pass a limit together."""
        if len(body) + len(data) > MAX_BODY_BYTES:
            raise RequestError("too_large", TOO_LARGE)
        if self._bytes - len(body) > MAX_BYTES:
            raise self._busy(f"calls in flight hold over {MAX_BYTES >> 20} MiB")
        if episode_id and self._bytes_of[episode_id] > MAX_EPISODE_BYTES:
            raise self._busy(f"this episode's calls in flight hold over {MAX_EPISODE_BYTES >> 20} MiB")
        body += data
        self._bytes += len(data)
        self._bytes_of[episode_id] += len(data)

    def _busy(self, reason: str) -> RequestError:
        self._refused_at = time.monotonic()
        return RequestError("busy", f"{reason}. Try again.")
