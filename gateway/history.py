"""Decide which earlier call a request continues, and build its prompt from that call's own ids."""

import hashlib
import json
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import msgspec
from msgspec.structs import replace

from rolltap.gateway.tokens.codec import Codec, parse_arguments
from rolltap.gateway.types import Request
from rolltap.traces.samples import shared_length, token_ids
from rolltap.traces.types import Call, Message, NewChain, Tool


def trail(messages: Iterable[Message], start: str = "") -> list[str]:
    """For each message, a hash of the history up to and with it.

    It is blind to what clients change when they send a reply back: white space around the content, the spacing
    and key order of arguments, call ids, and reasoning. The prompt keeps the reply as it was sampled.
    """
    hashes = []
    for message in messages:
        calls = [
            (call.name, json.dumps(parse_arguments(call.arguments), sort_keys=True)) for call in message.tool_calls
        ]
        said = message.content.strip() if message.role == "assistant" else (message.content, message.name)
        start = hashlib.sha256(msgspec.msgpack.encode((start, message.role, said, calls))).hexdigest()[:32]
        hashes.append(start)
    return hashes


def marks(reply: Message) -> frozenset[int]:
    """What `trail` is blind to. Where a client keeps any of it, it tells apart two replies with one hash."""
    return frozenset(hash(text) for text in (reply.reasoning.strip(), *(call.id for call in reply.tool_calls)) if text)


@dataclass(frozen=True)
class Prompt:
    ids: list[int]
    new_chain: NewChain | None
    parent: Call | None = None
    shared_tokens: int = 0
    shared_messages: int = 0
    rendered_whole: bool = True


class History:
    """The calls of one episode."""

    def __init__(self, calls: Iterable[Call] = ()) -> None:
        self.calls: dict[str, Call] = {}
        self.tokens = 0  # its memory, with text counted as the tokens that would take as much
        self._trails: dict[str, list[str]] = {}
        self._tools: dict[str, tuple[Tool, ...]] = {}
        self._ending_on: defaultdict[str, list[str]] = defaultdict(list)
        self._passing: dict[str, str] = {}  # a hash -> the latest call that added it to its trail
        self._continued_by: defaultdict[str, list[str]] = defaultdict(list)
        self._joined_by: dict[str, str] = {}
        for call in calls:
            if call.parent_id is None or call.parent_id in self.calls:  # else its parent was lost to a damaged file
                self.add(call)

    def add(self, call: Call) -> None:
        """A call that is already known is replaced."""
        known = call.call_id in self.calls
        self.calls[call.call_id] = call
        if known:
            return
        parent_id = call.parent_id or ""
        shared = self._trails.get(parent_id, [])[: call.shared_messages]
        own = trail([*call.messages, call.reply], shared[-1] if shared else "")
        self._trails[call.call_id] = shared + own
        self._tools[call.call_id] = self._tools[parent_id] if call.tools is None else call.tools
        self._passing |= dict.fromkeys(own, call.call_id)
        self._ending_on[call.history_hash].append(call.call_id)
        if call.parent_id and call.shared_tokens == self.calls[parent_id].length:
            self._continued_by[parent_id].append(call.call_id)
        text = msgspec.msgpack.encode((call.messages, call.tools, call.template_options, call.ignored, call.sampling))
        self.tokens += len(call.prompt_ids) + len(call.sampled_ids) + len(text) // 32

    def placed(self, call: Call) -> Call:
        """Of calls in flight that continue one reply, the first to be recorded joins its chain. The others branch."""
        if call.parent_id and call.new_chain is None:
            if self._joined_by.setdefault(call.parent_id, call.call_id) != call.call_id:
                return replace(call, new_chain="branch") if call.status == "delivered" else call
            if call.status != "delivered":
                del self._joined_by[call.parent_id]
        return call

    def tools_of(self, call: Call) -> tuple[Tool, ...]:
        return self._tools[call.call_id]

    def prompt(self, request: Request, hashes: Sequence[str], codec: Codec) -> Prompt:
        for seen in range(len(hashes), 0, -1):
            for call_id in self._likeliest_first(hashes[seen - 1], request.messages[seen - 1]):
                parent = self.calls[call_id]
                if parent.status == "delivered" and parent.sampled_ids and not self._mismatch(parent, request, codec):
                    ids = token_ids(parent, self.calls) + codec.extend(request, seen, parent.sampled_ids[-1])
                    new_chain: NewChain | None = "branch" if self._is_continued(call_id) else None
                    return Prompt(ids, new_chain, parent, parent.length, seen, rendered_whole=False)
        return self._start_chain(request, hashes, codec)

    def _likeliest_first(self, history_hash: str, reply: Message) -> list[str]:
        """Of the calls that gave this reply: one with its marks, then one not yet continued, then the latest."""
        latest_first = self._ending_on.get(history_hash, [])[::-1]
        return sorted(
            latest_first,
            key=lambda key: (-len(marks(self.calls[key].reply) & marks(reply)), self._is_continued(key)),
        )

    def _start_chain(self, request: Request, hashes: Sequence[str], codec: Codec) -> Prompt:
        """The nearest call is still its parent, so that what they share is stored once."""
        ids = codec.render(request)
        if not self.calls:
            return Prompt(ids, "first")
        seen = next((count for count in range(len(hashes), 0, -1) if hashes[count - 1] in self._passing), 0)
        parent = self.calls[self._passing[hashes[seen - 1]] if seen else next(reversed(self.calls))]
        shared = shared_length(ids, token_ids(parent, self.calls))
        reason = self._mismatch(parent, request, codec) if seen else None
        if not reason:
            only_reply_differs = seen == len(self._trails[parent.call_id]) - 1
            reason = (
                "history_changed" if not only_reply_differs else "retry" if seen == len(hashes) else "reply_changed"
            )
        return Prompt(ids, reason, parent, min(shared, parent.prompt_length), seen)

    def _is_continued(self, call_id: str) -> bool:
        return any(self.calls[child].status == "delivered" for child in self._continued_by.get(call_id, ()))

    def _mismatch(self, call: Call, request: Request, codec: Codec) -> NewChain | None:
        recorded = (call.tokenizer_hash, call.template_hash, call.template_options)
        if recorded != (codec.tokenizer_hash, codec.template_hash, request.template_options):
            return "template_changed"
        return "tools_changed" if self.tools_of(call) != request.tools else None
