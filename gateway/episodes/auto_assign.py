"""Find the episode of a call that names none, by the reply that it continues.

Many clients may have been given the same reply to the same prompt. Each request then claims one of those replies that
no other has continued, so that no two clients share an episode. It never finds an episode of another memory namespace,
whose prompt would hold that one's records.

Gateways that share a trace folder do not agree on these claims, so clients behind a load balancer must name their
episodes.
"""

import asyncio
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from rolltap.gateway.episodes.history import continues, reply_fingerprints
from rolltap.gateway.types import Request
from rolltap.traces.conversation import offered
from rolltap.traces.store.reader import TraceReader
from rolltap.traces.types import Call, Message, Tool

UNNAMED = "auto-"  # the start of such an episode's id
OPEN_ENDS = 50_000  # replies in memory. Older ones are found on disk
ATTEMPTS = 50_000  # requests whose retries are recognised

_EPISODES_AT_ONCE = 256
_TAIL = 32
_UNIQUE = 20  # characters in a tool call's id. Some providers count "call_0", "call_1"

_Key = tuple[str | None, str]  # a namespace, and the hash of a history, a tool call's id or the hash of a text


class _Fit(NamedTuple):
    """How well an end fits a request. Earlier fields weigh more."""

    shared_fingerprints: int
    not_continued: bool = True
    never_tried: bool = True
    delivered: bool = True
    same_setting: bool = True


@dataclass(slots=True)
class _End:
    """A reply that an unnamed episode gave. Equal replies in one episode are one end, since one client has them."""

    episode_id: str
    fingerprints: tuple[int, ...]
    setting: int
    delivered: bool
    continued: bool = False  # by a call that was answered
    tried: bool = False  # by one that broke off, and whose client may try again
    in_flight: int = 0

    def fit(self, kept_fingerprints: frozenset[int], setting: int) -> _Fit:
        return _Fit(
            shared_fingerprints=len(kept_fingerprints.intersection(self.fingerprints)),
            not_continued=not (self.continued or self.in_flight),
            never_tried=not self.tried,
            delivered=self.delivered,
            same_setting=self.setting == setting,
        )


@dataclass(slots=True)
class _Alike:
    """The ends that have one key."""

    ends: OrderedDict[str, _End] = field(default_factory=OrderedDict)  # by episode. The latest free one is last
    users: int = 0  # while it has any, it stays in memory
    searched: bool = False  # all that the disk had are among them
    searching: asyncio.Lock | None = None  # made when first needed, since few need one
    text: tuple[int, str] | None = None  # of a plain prompt with its reply: their length and their tail


class Claim:
    """A request's hold on the reply that it continues. It must be released."""

    def __init__(self, alike: _Alike, end: _End) -> None:
        self.episode_id = end.episode_id
        self._alike = alike
        self._end = end
        alike.users += 1
        end.in_flight += 1

    def settle(self, delivered: bool) -> None:
        """Note that the request became a call. If it is refused before that, the reply is free again."""
        if delivered:
            self._end.continued = True
            self._alike.ends.move_to_end(self.episode_id, last=False)
        else:
            self._end.tried = True

    def release(self) -> None:
        self._alike.users -= 1
        self._end.in_flight -= 1


class Unnamed:
    def __init__(self, reader: TraceReader) -> None:
        self._reader = reader
        self._alike: OrderedDict[_Key, _Alike] = OrderedDict()  # least recently used first
        self._end_count = 0
        self._tails: defaultdict[int, Counter[str]] = defaultdict(Counter)  # of plain texts, by their length
        self._attempts: OrderedDict[tuple[_Key, bool], list[str]] = OrderedDict()  # by request, and if it was answered
        self._attempt_count = 0
        self._ended: OrderedDict[str, None] = OrderedDict()

    def note(self, call: Call, tools: tuple[Tool, ...]) -> None:
        """Note a recorded reply, so that the request that continues it finds its episode."""
        if not (call.episode_id.startswith(UNNAMED) and call.history_hash):
            return
        namespace = _namespace(call)
        end = self._add((namespace, call.history_hash), _end_of(call, tools))
        end.delivered = call.status == "delivered"
        for call_id in _issued_id(call.reply):
            self._add((namespace, call_id), end)
        self._trim()

    def note_text(self, prompt: str, calls: Sequence[Call]) -> None:
        """Note the replies to a plain prompt. It has no messages to hash, so it is found only while in memory."""
        for call in calls:
            if not (call.episode_id.startswith(UNNAMED) and call.reply.content):
                continue
            text = prompt + call.reply.content
            key = _text_key(_namespace(call), text)
            self._add(key, _end_of(call, tools=()))
            if not self._alike[key].text:
                self._alike[key].text = len(text), text[-_TAIL:]
                self._tails[len(text)][text[-_TAIL:]] += 1
        self._trim()

    def note_attempt(self, request_key: _Key, episode_id: str, delivered: bool) -> None:
        if not episode_id.startswith(UNNAMED):
            return
        self._attempts.setdefault((request_key, delivered), []).append(episode_id)
        self._attempts.move_to_end((request_key, delivered))
        self._attempt_count += 1
        if self._attempt_count > ATTEMPTS:
            self._take_attempt(next(iter(self._attempts)), at=0)

    def note_end(self, episode_id: str) -> None:
        if episode_id.startswith(UNNAMED):
            self._ended[episode_id] = None
            if len(self._ended) > OPEN_ENDS:
                self._ended.popitem(last=False)

    def of_retry(self, request_key: _Key, repeated: bool) -> str | None:
        """Find the episode in which this request broke off, or, if its client says that it is a repeat, last came."""
        for delivered in (False, True) if repeated else (False,):
            while (request_key, delivered) in self._attempts:
                episode_id = self._take_attempt((request_key, delivered), at=-1)
                if episode_id not in self._ended:
                    return episode_id
        return None

    async def of_replies(self, request: Request, hashes: Sequence[str]) -> Claim | None:
        """Claim the last of the request's replies that an unnamed episode gave."""
        replies = [(key, m) for key, m in zip(hashes, request.messages, strict=True) if m.role == "assistant"]
        if not replies:
            return None
        last_hash, last = replies[-1]
        for call_id in _issued_id(last):  # it finds the reply even if the client has changed the history
            alike = self._alike.get((request.namespace, call_id))
            if alike and (len(alike.ends) == 1 or (request.namespace, last_hash) not in self._alike):
                return await self._claim_reply(call_id, last, request, on_disk=False)
        claim = await self._claim_reply(last_hash, last, request, on_disk=True)
        if claim or len(replies) == 1:
            return claim
        stored = await asyncio.to_thread(self._last_stored, [key for key, _ in replies])
        if stored is None:
            return None
        # The client has rewritten its last reply. It is one of those that sent the request before that reply.
        answered = (request.namespace, hashes[hashes.index(last_hash) - 1]), True
        if answered in self._attempts:
            end = _End(self._take_attempt(answered, at=-1), fingerprints=(), setting=0, delivered=True)
            if end.episode_id not in self._ended:
                return Claim(_Alike(OrderedDict({end.episode_id: end})), end)
        return await self._claim_reply(stored, dict(replies)[stored], request, on_disk=True)

    def of_text(self, prompt: str, request: Request) -> Claim | None:
        """Claim the longest plain prompt and reply that this prompt starts with."""
        lengths = [
            length
            for length, tails in self._tails.items()
            if length <= len(prompt) and prompt[max(0, length - _TAIL) : length] in tails
        ]
        for length in sorted(lengths, reverse=True):
            alike = self._alike.get(_text_key(request.namespace, prompt[:length]))
            end = alike and self._best(alike, frozenset(), _setting(request.model, ()))
            if alike and end:
                return Claim(alike, end)
        return None

    async def _claim_reply(self, name: str, reply: Message, request: Request, on_disk: bool) -> Claim | None:
        """Claim the best end under a hash or a call id. If memory has no free one that fits, the disk may have."""
        key = (request.namespace, name)
        kept_fingerprints = reply_fingerprints(reply)
        setting = _setting(request.model, request.tools)
        alike = self._used(key)
        unread: list[str] | None = None
        alike.users += 1
        try:
            while True:
                end = self._best(alike, kept_fingerprints, setting)
                if not on_disk or (end and _will_do(end, reply, alike.searched)):
                    break
                alike.searching = alike.searching or asyncio.Lock()
                async with alike.searching:
                    if (
                        self._best(alike, kept_fingerprints, setting) is not end
                    ):  # another request has read more meanwhile
                        continue
                    if unread is None:
                        unread = await asyncio.to_thread(self._episodes_with, [name])
                    unread = [episode_id for episode_id in unread if episode_id not in alike.ends]
                    if not unread:
                        alike.searched = True
                        on_disk = False
                        continue
                    batch, unread = unread[:_EPISODES_AT_ONCE], unread[_EPISODES_AT_ONCE:]
                    for stored in await asyncio.to_thread(self._stored_ends, batch, key):
                        self._add(key, stored)
            return Claim(alike, end) if end else None
        finally:
            alike.users -= 1
            if not (alike.ends or alike.users):
                del self._alike[key]

    def _best(self, alike: _Alike, kept_fingerprints: frozenset[int], setting: int) -> _End | None:
        best, best_fit = None, None
        for end in reversed(alike.ends.values()):
            if end.episode_id in self._ended:
                continue
            fit = end.fit(kept_fingerprints, setting)
            if best_fit is None or fit > best_fit:
                best, best_fit = end, fit
            if fit == _Fit(shared_fingerprints=len(kept_fingerprints)):
                break
        return best

    def _used(self, key: _Key) -> _Alike:
        if key not in self._alike:
            self._alike[key] = _Alike()
        self._alike.move_to_end(key)
        return self._alike[key]

    def _add(self, key: _Key, end: _End) -> _End:
        """Add an end under a key. If its episode already has one there, merge the two and return that."""
        ends = self._used(key).ends
        if end.episode_id not in ends:
            ends[end.episode_id] = end
            self._end_count += 1
        known = ends[end.episode_id]
        known.fingerprints = tuple({*known.fingerprints, *end.fingerprints})
        return known

    def _trim(self) -> None:
        while self._end_count > OPEN_ENDS:
            key = next((key for key, alike in self._alike.items() if not alike.users), None)
            if key is None:
                return
            alike = self._alike.pop(key)
            self._end_count -= len(alike.ends)
            if alike.text:
                length, tail = alike.text
                self._tails[length][tail] -= 1
                if not self._tails[length][tail]:
                    del self._tails[length][tail]
                if not self._tails[length]:
                    del self._tails[length]

    def _take_attempt(self, key: tuple[_Key, bool], at: int) -> str:
        episode_id = self._attempts[key].pop(at)
        self._attempt_count -= 1
        if not self._attempts[key]:
            del self._attempts[key]
        return episode_id

    def _episodes_with(self, hashes: Collection[str]) -> list[str]:
        return [key for key in self._reader.episodes_with_history(hashes) if key.startswith(UNNAMED)]

    def _last_stored(self, hashes: Sequence[str]) -> str | None:
        """Find the last of these histories on which a call of an open episode ended.

        The very last is in no such episode. If it is in another, the client's episode has ended, and none is found.
        """
        if self._episodes_with(hashes[-1:]):
            return None
        episode_ids = self._episodes_with(hashes[:-1])
        for start in range(0, len(episode_ids), _EPISODES_AT_ONCE):
            traces = self._reader.read(episode_ids[start : start + _EPISODES_AT_ONCE], ids=False)
            known = {call.history_hash for trace in traces if trace.episode.status == "open" for call in trace.calls}
            for key in reversed(hashes):
                if key in known:
                    return key
        return None

    def _stored_ends(self, episode_ids: Sequence[str], key: _Key) -> list[_End]:
        ends = []
        for trace in self._reader.read(episode_ids[::-1], ids=False):
            if trace.episode.status != "open":
                continue
            tools = offered(trace)
            replies = [call for call in trace.calls if (_namespace(call), call.history_hash) == key]
            reply_ids = {call.call_id for call in replies}
            later = [call for call in trace.calls if call.parent_id in reply_ids and continues(call)]
            for call in replies:
                end = _end_of(call, tools[call.call_id])
                end.delivered = any(reply.status == "delivered" for reply in replies)
                end.continued = any(child.status == "delivered" for child in later)
                end.tried = bool(later)
                ends.append(end)
        return ends


def _will_do(end: _End, reply: Message, searched: bool) -> bool:
    """Whether there is no reason to look on disk for a better end."""
    if end.continued or end.in_flight:
        return False
    has_fingerprints = bool(_issued_id(reply) or reply.reasoning.strip())
    has_other_fingerprints = has_fingerprints and reply_fingerprints(reply).isdisjoint(end.fingerprints)
    return searched or (end.delivered and not end.tried and not has_other_fingerprints)


def _issued_id(reply: Message) -> list[str]:
    """Give the id of its first tool call, if that is long enough to be unique."""
    return [call.id for call in reply.tool_calls[:1] if len(call.id) >= _UNIQUE]


def _namespace(call: Call) -> str | None:
    return call.memory.namespace if call.memory else None


def _text_key(namespace: str | None, text: str) -> _Key:
    return namespace, f"text {hash(text)}"


def _setting(model: str, tools: tuple[Tool, ...]) -> int:
    """Hash what a history's hash leaves out, and a client seldom changes between its calls."""
    return hash((model, tools))


def _end_of(call: Call, tools: tuple[Tool, ...]) -> _End:
    return _End(
        episode_id=call.episode_id,
        fingerprints=tuple(reply_fingerprints(call.reply)),
        setting=_setting(call.requested_model, tools),
        delivered=call.status == "delivered",
    )
