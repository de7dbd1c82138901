"""Write a prompt's ids as JSON. Every call sends its whole prompt, and most of that was written for an earlier call."""

from array import array
from collections import OrderedDict
from typing import Any, NamedTuple

import msgspec

from rolltap.gateway.engines.base import Generation

MAX_BYTES = 32 << 20  # about 3 million ids

_ENTRY_BYTES = 300


def _as_list(ids: Any) -> object:
    if not isinstance(ids, array):
        raise NotImplementedError(f"{type(ids).__name__} has no JSON form")
    return ids.tolist()


encode_json = msgspec.json.Encoder(enc_hook=_as_list).encode


class _Written(NamedTuple):
    ids: bytes
    json: bytes

    @property
    def size(self) -> int:
        return _ENTRY_BYTES + len(self.ids) + len(self.json)


class PromptCache:
    """Each recent episode's latest prompt, with its JSON. Of a prompt that extends it, only the rest is encoded."""

    def __init__(self, max_bytes: int = MAX_BYTES) -> None:
        self.size = 0  # bytes
        self._max_bytes = max_bytes
        self._latest: OrderedDict[str, _Written] = OrderedDict()  # by episode, least recently used first

    def json(self, generation: Generation) -> msgspec.Raw:
        ids = array("I", generation.prompt_ids)
        packed = ids.tobytes()
        earlier = self._latest.pop(generation.episode_id, None)
        if earlier:
            self.size -= earlier.size
        if earlier and 0 < len(earlier.ids) < len(packed) and packed.startswith(earlier.ids):
            rest = encode_json(ids[len(earlier.ids) // ids.itemsize :])
            json = b"%s,%s" % (earlier.json[:-1], rest[1:])
        else:
            json = encode_json(ids)
        self._remember(generation.episode_id, _Written(packed, json))
        return msgspec.Raw(json)

    def _remember(self, episode_id: str, written: _Written) -> None:
        self._latest[episode_id] = written
        self.size += written.size
        while self.size > self._max_bytes:
            _, oldest = self._latest.popitem(last=False)
            self.size -= oldest.size
