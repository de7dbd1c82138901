"""Hold the token ids of an episode's calls in little memory.

An id takes 4 bytes here, and 40 in a tuple. Prompts are cut into chunks by their content, and equal chunks are held
once. So an agent that drops its oldest turns, and sends a new prompt with each call, adds only its new turn.
"""

from array import array
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from rolltap.traces.types import Call

_ID_BYTES = 4
_REFERENCE_BYTES = 8
_CHUNK_OVERHEAD = 100  # bytes: its object, and its entry in a dict
_UNCUT = 1024  # ids. Fewer are one chunk
_MEAN_CHUNK = 256
_SHORTEST_CHUNK = 32
_HASH_WEIGHTS = np.array([2654435761, 2246822519, 3266489917, 668265263], np.uint32)


class _Packed(NamedTuple):
    shared_tokens: int
    prompt_length: int
    base_id: str | None  # the nearest ancestor whose own ids are among the shared ones
    prompt: tuple[bytes, ...]
    sampled: bytes
    logprobs: bytes


class PackedIds:
    def __init__(self) -> None:
        self.size = 0  # bytes
        self._calls: dict[str, _Packed] = {}
        self._chunks: dict[bytes, bytes] = {}

    def add(self, call: Call) -> None:
        """Keep a call's ids and log-probabilities. Its parent must have been added."""
        base_id = call.parent_id
        while base_id and self._calls[base_id].shared_tokens >= call.shared_tokens:
            base_id = self._calls[base_id].base_id
        packed = _Packed(
            shared_tokens=call.shared_tokens,
            prompt_length=call.prompt_length,
            base_id=base_id,
            prompt=tuple(self._held_once(chunk) for chunk in _chunks(call.prompt_ids)),
            sampled=array("I", call.sampled_ids).tobytes(),
            logprobs=array("d", call.logprobs).tobytes(),
        )
        self._calls[call.call_id] = packed
        self.size += _REFERENCE_BYTES * len(packed.prompt) + len(packed.sampled) + len(packed.logprobs)

    def of(self, call_id: str) -> "array[int]":
        """Return the call's whole prompt, then its sampled ids, in a new array. A list would cost an object an id."""
        link = self._calls[call_id]
        pieces = [b"".join([*link.prompt, link.sampled])]
        while link.base_id:
            base = self._calls[link.base_id]
            used = link.shared_tokens - base.shared_tokens
            pieces.append(b"".join([*base.prompt, base.sampled])[: used * _ID_BYTES])
            link = base
        return array("I", b"".join(reversed(pieces)))

    def prompt_length(self, call_id: str) -> int:
        return self._calls[call_id].prompt_length

    def sampled(self, call_id: str) -> list[int]:
        return _unpacked(self._calls[call_id].sampled)

    def has_sampled(self, call_id: str) -> bool:
        return bool(self._calls[call_id].sampled)

    def restored(self, call: Call) -> Call:
        """Give a call its ids and log-probabilities back, so that it can be recorded again."""
        packed = self._calls[call.call_id]
        return replace(
            call,
            prompt_ids=tuple(_unpacked(b"".join(packed.prompt))),
            sampled_ids=tuple(_unpacked(packed.sampled)),
            logprobs=tuple(array("d", packed.logprobs)),
        )

    def _held_once(self, chunk: bytes) -> bytes:
        if chunk not in self._chunks:
            self._chunks[chunk] = chunk
            self.size += len(chunk) + _CHUNK_OVERHEAD
        return self._chunks[chunk]


def _unpacked(data: bytes) -> list[int]:
    return array("I", data).tolist()


def _chunks(ids: Sequence[int]) -> list[bytes]:
    """Cut where a hash of the next few ids is small. A passage then gets the same cuts wherever it stands."""
    data = array("I", ids).tobytes()
    if len(ids) < _UNCUT:
        return [data]
    hashes = np.correlate(np.frombuffer(data, np.uint32), _HASH_WEIGHTS)
    candidates = np.flatnonzero(hashes < 2**32 // _MEAN_CHUNK)
    cuts = candidates[np.diff(candidates, prepend=0) >= _SHORTEST_CHUNK]
    offsets = [0, *(cuts * _ID_BYTES).tolist(), len(data)]
    return [data[start:end] for start, end in pairwise(offsets)]
