"""Decide which earlier call a request continues. It looks at messages alone, so it serves hosted models too."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

import msgspec
from msgspec.structs import replace

from rolltap.gateway.episodes.packed_ids import PackedIds
from rolltap.gateway.json_body import parse_arguments
from rolltap.gateway.types import GRADING, Request
from rolltap.traces.conversation import history
from rolltap.traces.types import Call, Message, NewChain, Tool

T = TypeVar("T")

# Measured sizes in memory, in bytes, apart from text and ids.
_CALL_BYTES = 2000
_MESSAGE_BYTES = 150  # of each time that a call holds one, with its hash
_GRADER_BYTES = 100

_pack = msgspec.msgpack.Encoder().encode
_sorted_json = msgspec.json.Encoder(order="sorted").encode


def prefix_hashes(messages: Iterable[Message], start: str = "") -> list[str]:
    """Hash the history up to and including each message.

    The hashes ignore what clients change when they send a reply back: white space around the content, the spelling
    and key order of arguments, call ids, and reasoning. The prompt keeps the reply as it was sampled.
    """
    hashes = []
    for message in messages:
        said: object = (message.content, message.name, message.images)
        if message.role == "assistant":
            calls = [(call.name, _sorted_json(_plain(parse_arguments(call.arguments)))) for call in message.tool_calls]
            said = (message.content.strip(), calls)
        start = hashlib.sha256(_pack((start, message.role, said))).hexdigest()[:32]
        hashes.append(start)
    return hashes


def _plain(value: object) -> object:
    """Turn whole floats into integers, since JavaScript writes 1.0 back as 1."""
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_plain(item) for item in value]
    return int(value) if isinstance(value, float) and value.is_integer() else value


def reply_fingerprints(reply: Message) -> frozenset[int]:
    """Hash the reasoning and the call ids. If a client keeps any, they tell apart two replies with one prefix hash."""
    texts = [reply.reasoning.strip(), *(call.id for call in reply.tool_calls)]
    return frozenset(hash(text) for text in texts if text)


def continues(call: Call) -> bool:
    """Whether its prompt holds all of its parent's prompt and reply."""
    return call.new_chain in (None, "branch")


def is_needed(call: Call) -> bool:
    """Whether the episode cannot be scored if this call fails. An agent can do without other side calls."""
    return call.purpose == "task" or call.route is not None


def message_count(call: Call) -> int:
    """Count the messages of a call's whole history, without its reply."""
    return call.shared_messages + len(call.messages)


class History:
    """The calls of one episode to the policy. Each route's calls are in a history of their own, under this one.

    A call finds its parent in one history alone, so a route's calls never join, break or parent the policy's chains.

    The calls in `calls` have no token ids or log-probabilities. `ids` holds those.
    """

    def __init__(self, calls: Iterable[Call] = (), route: str | None = None) -> None:
        self._route = route
        self._routes: dict[str, History] = {}
        self.calls: dict[str, Call] = {}
        self.graders: set[str] = set()  # the ids of calls that grade it. Nothing else here knows of them
        self.ids = PackedIds()
        self._size = 0
        self._held: dict[Any, Any] = {}  # messages and tools, each by itself, so that equal ones are held once
        self.unanswered: dict[str, str] = {}  # requests that failed and were never answered, by hash: the error
        self._hashes: dict[str, list[str]] = {}  # of a call's own messages and reply
        self._tools: dict[str, tuple[Tool, ...]] = {}
        self._ending_on: defaultdict[str, list[str]] = defaultdict(list)
        self._answering: dict[str, list[str]] = {}  # a request's hash -> the choices of its latest answer
        self._broken_off: Counter[str] = Counter()  # attempts at a request that no retry has yet accounted for
        self._passing: dict[str, str] = {}  # a hash -> the latest call that added its message
        self._continued_by: defaultdict[str, list[str]] = defaultdict(list)
        self._joined_by: dict[str, str] = {}
        for call in calls:
            self.add(call)

    @property
    def size(self) -> int:
        """About how many bytes of memory it takes, with its routes."""
        return sum(history._size + history.ids.size for history in self.with_routes())

    def of_route(self, route: str | None) -> "History":
        """Return that route's history, or for None the policy's."""
        if route is None:
            return self
        if route not in self._routes:
            self._routes[route] = History(route=route)
        return self._routes[route]

    def with_routes(self) -> list["History"]:
        return [self, *self._routes.values()]

    def holding(self, call_id: str) -> "History | None":
        """Find the history that has this call: the policy's, or a route's."""
        return next((history for history in self.with_routes() if call_id in history.calls), None)

    def last_call(self) -> Call | None:
        return next(reversed(self.calls.values()), None)

    def all_calls(self) -> list[Call]:
        return [call for history in self.with_routes() for call in history.calls.values()]

    def add(self, call: Call) -> None:
        """Add a recorded call. One that is already known is replaced."""
        if call.purpose in GRADING:
            self.graders.add(call.call_id)
            self._size += _GRADER_BYTES
            return
        if call.route != self._route:
            self.of_route(call.route).add(call)
            return
        if call.parent_id is not None and call.parent_id not in self.calls:  # its parent was lost to a damaged file
            return
        known = call.call_id in self.calls
        if not known:
            self.ids.add(call)
        self.calls[call.call_id] = self._compact(call)
        if not known:
            self._index(self.calls[call.call_id])

    def _index(self, call: Call) -> None:
        """Enter a new call in the tables by which later requests find it."""
        shared = self._shared_hash(call)
        own = prefix_hashes([*call.messages, call.reply], shared)
        self._hashes[call.call_id] = own
        request_hash = own[-2] if call.messages else shared
        self._tools[call.call_id] = self._tools[call.parent_id or ""] if call.tools is None else call.tools
        self._passing |= dict.fromkeys(own, call.call_id)
        self._ending_on[call.history_hash].append(call.call_id)
        if call.new_chain == "choice":
            self._answering.setdefault(request_hash, []).append(call.call_id)
        else:
            self._answering[request_hash] = [call.call_id]
            if call.status != "delivered":
                self._broken_off[request_hash] += 1
        if call.status == "failed" and is_needed(call):
            self.unanswered[request_hash] = call.error or "a call failed"
        elif call.status == "delivered":
            self.unanswered.pop(request_hash, None)
        if call.parent_id and continues(call):
            self._continued_by[call.parent_id].append(call.call_id)
        settings = _pack((call.template_options, call.ignored, call.sampling, call.response_schema, call.grammar))
        self._size += _CALL_BYTES + _MESSAGE_BYTES * len(own) + len(settings)

    def _compact(self, call: Call) -> Call:
        return replace(
            call,
            prompt_ids=(),
            sampled_ids=(),
            logprobs=(),
            messages=tuple(map(self._held_once, call.messages)),
            reply=self._held_once(call.reply),
            added=self._held_once(call.added),
            tools=self._held_once(call.tools),
        )

    def _held_once(self, value: T) -> T:
        if value not in self._held:
            self._held[value] = value
            self._size += len(_pack(value))
        held: T = self._held[value]
        return held

    def place(self, draft: Call, request: Request, hashes: Sequence[str]) -> Call:
        """Give the draft its parent, and the messages and tools that the parent lacks."""
        for seen in range(len(hashes), 0, -1):
            for parent in self._likeliest_first(hashes[seen - 1], request, seen):
                if self.can_continue(parent) and not self._mismatch(parent, draft, request):
                    return self._under(parent, self.joining(parent, draft), seen, draft, request)
            if seen == 1:
                break
            for parent in self._amended(hashes[seen - 2], request.messages[seen - 1]):
                if self.can_continue(parent) and not self._mismatch(parent, draft, request):
                    # The row keeps the reply in the client's form, which is the one that later requests will hold.
                    return self._under(parent, self.joining(parent, draft), seen - 1, draft, request)
        return self._start_chain(draft, request, hashes)

    def _start_chain(self, draft: Call, request: Request, hashes: Sequence[str]) -> Call:
        """Place a draft that continues no call, and say why it does not."""
        if not any(call.purpose == draft.purpose for call in self.calls.values()):
            return replace(draft, new_chain="first", messages=request.messages, tools=request.tools)
        # The nearest call is still its parent, so that what they share is stored once.
        seen = len(hashes)
        while seen and hashes[seen - 1] not in self._passing:
            seen -= 1
        parent_id = self._passing[hashes[seen - 1]] if seen else next(reversed(self.calls))
        parent = self.calls[parent_id]

        reason: NewChain
        mismatch = self._mismatch(parent, draft, request)
        if seen and mismatch:
            reason = mismatch
        elif seen != message_count(parent):
            reason = "history_changed"
        elif seen == len(hashes):
            reason = "retry"
        else:
            reason = "reply_changed"
        return self._under(parent, reason, seen, draft, request)

    def can_continue(self, call: Call) -> bool:
        """Whether a request may continue this call. An undelivered one may be: the request shows that it arrived."""
        if call.status == "failed" or not call.finish_reason:
            return False
        return self.ids.has_sampled(call.call_id) or not call.trainable

    def joining(self, parent: Call, draft: Call) -> NewChain | None:
        """Return None if the draft extends its parent's chain, or else "branch". A side call never extends a task's."""
        return "branch" if draft.purpose != parent.purpose or self._is_continued(parent) else None

    def placed(self, call: Call) -> Call:
        """Settle a call's chain as it is recorded. Of several that continue one reply, all but the first branch."""
        if call.parent_id and call.new_chain is None:
            if self._joined_by.setdefault(call.parent_id, call.call_id) != call.call_id:
                return replace(call, new_chain="branch") if call.status == "delivered" else call
            if call.status != "delivered":
                del self._joined_by[call.parent_id]
        return call

    def request_hash(self, draft: Call) -> str:
        """Return the hash of a placed draft's history."""
        shared = self._shared_hash(draft)
        return prefix_hashes(draft.messages, shared)[-1] if draft.messages else shared

    def explains_retry(self, request_hash: str) -> bool:
        """Whether an attempt at this request is known to have broken off. Each explains one retry."""
        if not self._broken_off[request_hash]:
            return False
        self._broken_off[request_hash] -= 1
        return True

    def unused_answer(self, request_hash: str, draft: Call) -> list[Call]:
        """Return the choices last given to this request, if nothing shows that the client has them."""
        calls = [self.calls[key] for key in self._answering.get(request_hash, ())]
        calls = [c for c in calls if c.purpose == draft.purpose and c.requested_model == draft.requested_model]
        unused = all(call.status == "delivered" and call.call_id not in self._continued_by for call in calls)
        return calls if unused else []

    def messages_of(self, call: Call) -> list[Message]:
        """List a call's whole history, then its reply."""
        return history(call, self.calls)

    def tools_of(self, call: Call) -> tuple[Tool, ...]:
        return self._tools[call.call_id]

    def _shared_hash(self, call: Call) -> str:
        """Return the prefix hash of the messages that a call shares with its parent."""
        count = call.shared_messages
        if not count:
            return ""
        while call.shared_messages >= count:
            call = self.calls[call.parent_id or ""]
        return self._hashes[call.call_id][count - call.shared_messages - 1]

    def _under(self, parent: Call, new_chain: NewChain | None, seen: int, draft: Call, request: Request) -> Call:
        return replace(
            draft,
            parent_id=parent.call_id,
            new_chain=new_chain,
            shared_messages=seen,
            messages=request.messages[seen:],
            tools=None if self._tools[parent.call_id] == request.tools else request.tools,
        )

    def _likeliest_first(self, history_hash: str, request: Request, seen: int) -> list[Call]:
        """Rank the calls that gave this reply: named, with its fingerprints, delivered, not yet continued, latest."""
        calls = [self.calls[key] for key in reversed(self._ending_on.get(history_hash, ()))]
        if len(calls) > 1:
            named = request.previous and request.previous.call_id
            kept = reply_fingerprints(request.messages[seen - 1])
            calls.sort(key=lambda c: (c.status != "delivered", self._is_continued(c)))
            calls.sort(key=lambda c: (c.call_id != named, -len(reply_fingerprints(c.reply) & kept)))
        return calls

    def _amended(self, request_hash: str, sent: Message) -> list[Call]:
        """Find the call whose reply this is by its text and its tool calls' ids, though the calls differ.

        Agents fill in defaults and repair names before they send a reply back. A later edit starts a chain.
        """

        def outline(reply: Message) -> object:
            return reply.content.strip(), [call.id for call in reply.tool_calls]

        calls = [self.calls[key] for key in self._answering.get(request_hash, ())] if sent.tool_calls else []
        return [call for call in calls if outline(call.reply) == outline(sent) and not self._is_continued(call)]

    def _is_continued(self, call: Call) -> bool:
        children = (self.calls[key] for key in self._continued_by.get(call.call_id, ()))
        return any(child.status == "delivered" and child.purpose == call.purpose for child in children)

    def _mismatch(self, call: Call, draft: Call, request: Request) -> NewChain | None:
        recorded = (call.tokenizer_hash, call.template_hash, call.template_options)
        if recorded != (draft.tokenizer_hash, draft.template_hash, draft.template_options):
            return "template_changed"
        return "tools_changed" if self._tools[call.call_id] != request.tools else None
