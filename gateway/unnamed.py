"""Find the episode of a call that names none, by the reply that it continues.

It never finds one of another memory namespace, whose prompt would hold that one's records.
"""

import asyncio
from collections import OrderedDict, deque
from collections.abc import Sequence
from dataclasses import dataclass

from rolltap.gateway.history import marks
from rolltap.traces.reader import TraceReader
from rolltap.traces.types import Call, Message

UNNAMED = "auto-"  # the start of such an episode's id
OPEN_ENDS = 20_000
ALIKE = 256  # episodes with one history that are told apart
OPEN_TEXTS = 1024

_TAIL = 32
_UNIQUE = 20  # characters in a tool call's id. Some providers count "call_0", "call_1"

_Asked = tuple[str | None, str]  # a request's namespace and hash


@dataclass(slots=True)
class _End:
    """A reply that an unnamed episode gave."""

    episode_id: str
    namespace: str | None
    marks: frozenset[int]
    continued: bool = False


class Unnamed:
    def __init__(self, reader: TraceReader) -> None:
        self._reader = reader
        self._ends: OrderedDict[str, list[_End]] = OrderedDict()  # by history hash, and by a reply's first tool call
        self._attempts: OrderedDict[_Asked, list[tuple[bool, str]]] = OrderedDict()  # delivered?, episode
        self._ended: OrderedDict[str, None] = OrderedDict()
        self._texts: deque[tuple[int, str, int, str]] = deque(maxlen=OPEN_TEXTS)  # length, tail, hash, episode

    def note(self, call: Call) -> None:
        if call.episode_id.startswith(UNNAMED) and call.status == "delivered" and call.history_hash:
            end = _end_of(call)
            for key in (call.history_hash, *(tool_call.id for tool_call in call.reply.tool_calls[:1])):
                self._ends.setdefault(key, []).append(end)
                del self._ends[key][:-ALIKE]
            while len(self._ends) > OPEN_ENDS:
                self._ends.popitem(last=False)

    def note_attempt(self, asked: _Asked, episode_id: str, delivered: bool) -> None:
        if episode_id.startswith(UNNAMED):
            self._attempts.setdefault(asked, []).append((delivered, episode_id))
            del self._attempts[asked][:-ALIKE]
            if len(self._attempts) > OPEN_ENDS:
                self._attempts.popitem(last=False)

    def note_end(self, episode_id: str) -> None:
        if episode_id.startswith(UNNAMED):
            self._ended[episode_id] = None
            if len(self._ended) > OPEN_ENDS:
                self._ended.popitem(last=False)

    def of_retry(self, asked: _Asked, repeated: bool) -> str | None:
        """The episode in which this request broke off, or, if its client says that it is a repeat, last came."""
        attempts = self._attempts.get(asked, [])
        fitting = [(ok, key) for ok, key in reversed(attempts) if (repeated or not ok) and key not in self._ended]
        if not fitting:
            return None
        attempts.remove(found := min(fitting, key=lambda attempt: attempt[0]))
        return found[1]

    async def of_replies(
        self, replies: Sequence[tuple[str, Message]], namespace: str | None, claim: bool
    ) -> str | None:
        """The episode that gave the last known of these replies, each with its history's hash."""
        if not replies:
            return None
        last_hash, last = replies[-1]
        issued = [tool_call.id for tool_call in last.tool_calls[:1] if len(tool_call.id) >= _UNIQUE]
        if not (ends := next(filter(None, map(self._ends.get, (last_hash, *issued))), None)):
            ends = await asyncio.to_thread(self._stored_ends, [key for key, _ in replies])
        if not (ends := [end for end in ends if end.namespace == namespace and end.episode_id not in self._ended]):
            return None
        end = max(reversed(ends), key=lambda end: (len(end.marks & marks(last)), not end.continued))
        end.continued |= claim
        return end.episode_id

    def note_text(self, episode_id: str, prompt: str, calls: Sequence[Call]) -> None:
        """A plain prompt has no messages to hash, so only the latest are found, and none after a restart."""
        if episode_id.startswith(UNNAMED):
            for text in (prompt + call.reply.content for call in calls if call.reply.content):
                self._texts.append((len(text), text[-_TAIL:], hash((_namespace(calls[0]), text)), episode_id))

    def of_text(self, prompt: str, namespace: str | None) -> str | None:
        for length, tail, digest, episode_id in reversed(self._texts):
            if prompt.endswith(tail, 0, length) and hash((namespace, prompt[:length])) == digest:
                return episode_id
        return None

    def _stored_ends(self, hashes: list[str]) -> list[_End]:
        ids = [key for key in self._reader.episodes_with_history(set(hashes)) if key.startswith(UNNAMED)][:ALIKE]
        calls = [
            call for trace in self._reader.read(ids[::-1]) if trace.episode.status == "open" for call in trace.calls
        ]
        known = {call.history_hash for call in calls}
        last = next((key for key in reversed(hashes) if key in known), None)
        return [_end_of(call) for call in calls if call.history_hash == last]


def _namespace(call: Call) -> str | None:
    return call.memory.namespace if call.memory else None


def _end_of(call: Call) -> _End:
    return _End(call.episode_id, _namespace(call), marks(call.reply))
