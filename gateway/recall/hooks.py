"""Memory around a call. It works in threads, and whatever goes wrong in it, the call goes on and its row says why."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from msgspec.structs import replace

from rolltap.core.errors import describe
from rolltap.gateway.episodes.history import History, continues
from rolltap.gateway.prompts.base import Prompt
from rolltap.gateway.recall import injection
from rolltap.gateway.tokens.codec import Codec
from rolltap.gateway.types import ContextOverflow, Request, RequestError
from rolltap.memory import episodes as visits
from rolltap.memory.recall.prompt_block import Count, estimate
from rolltap.memory.store.file import MemoryFile
from rolltap.memory.types import BadInput, EpisodeMemory, checked_namespace
from rolltap.traces.conversation import brief, news
from rolltap.traces.conversation import history as whole_history
from rolltap.traces.rewards import reward
from rolltap.traces.samples import by_id, is_turn
from rolltap.traces.types import Call, Episode, Recall, Trace

T = TypeVar("T")

SECONDS = 30  # that a call waits for memory
THREADS = 4
REPLY_ROOM = 64  # tokens of the context window that recalled text must leave, where a reply's own limit would not fit

log = logging.getLogger(__name__)


def require_namespace(name: str) -> None:
    try:
        checked_namespace(name)
    except BadInput as error:
        raise RequestError("invalid", str(error), "namespace") from error


def visit_of(episode: Episode) -> EpisodeMemory | None:
    if not (grant := episode.memory):
        return None
    return EpisodeMemory(
        namespace=grant.namespace,
        episode_id=episode.episode_id,
        group_id=episode.group_id,
        task_id=episode.task_id,
        writes=grant.write,
        explores=episode.task_id is not None or episode.group_id is not None,
    )


class MemoryHooks:
    def __init__(self, bank: MemoryFile, codec: Codec | None, window: int | None) -> None:
        self._window = window
        self.bank = bank
        self._count: Count = (lambda text: len(codec.tokenizer.encode(text).ids)) if codec else estimate
        self._threads = ThreadPoolExecutor(THREADS, "memory")

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)

    async def open(self, episode: Episode) -> None:
        """A group's snapshot is taken before any of its episodes can write. If that fails, a call tries again."""
        if visit := visit_of(episode):
            try:
                await self._run(lambda: visits.snapshot_of(self.bank, visit))
            except Exception as error:
                log.warning("memory took no snapshot for episode %s: %s", episode.episode_id, describe(error))

    async def recalled(
        self,
        visit: EpisodeMemory,
        request: Request,
        plain: Prompt,
        history: History,
        build: Callable[[Request], Awaitable[Prompt]],
        max_tokens: int | None,
        trial: bool = False,
    ) -> tuple[Request, Prompt]:
        """`plain` is the prompt without it, which `build` made."""
        draft, used = plain.draft, Recall(namespace=visit.namespace)
        chain = list(injection.chain_before(draft, history))
        request = replace(request, quotes=tuple(quote for call in chain for quote in injection.quotes_in(call)))

        def without(error: str | None = None) -> tuple[Request, Prompt]:
            return request, Prompt(replace(draft, memory=replace(used, error=error)), plain.ids)

        if isinstance(request.prompt, tuple):
            return without("a prompt of token ids is sampled as it is")
        if draft.purpose != "task" or not (asked := injection.asking(request, draft, history)):
            return without()
        known = {key for call in chain if call.memory for key in call.memory.records}
        try:
            found = await self._run(lambda: visits.recall(self.bank, visit, asked[1], known, self._count, trial))
        except Exception as error:
            return without(f"recall failed: {describe(error)}")
        used = replace(used, action=found.action, snapshot=found.snapshot, error=found.fault)
        if not found.text:
            return without(found.fault)
        longer = replace(request, quotes=(*request.quotes, (asked[0], found.text)))
        try:
            prompt = await build(longer)
        except ContextOverflow:
            prompt = None
        fitted = max_tokens if max_tokens and len(plain.ids) + max_tokens <= (self._window or 0) else REPLY_ROOM
        if not prompt or (self._window and len(prompt.ids) + fitted > self._window):
            return without("the context window has no room for what was recalled")
        if _continued(prompt.draft) != _continued(draft):
            return without("another call changed the chain meanwhile")
        used = replace(used, records=found.records, message=asked[0])
        draft = replace(prompt.draft, memory=used, added=(*prompt.draft.added, injection.added(found.text)))
        return longer, Prompt(draft, prompt.ids)

    async def observed(self, visit: EpisodeMemory, call: Call, history: History) -> Call:
        """Keeps what is new in a finished call."""
        tries = (
            c for c in history.calls.values() if call.parent_id in (c.call_id, c.new_chain == "retry" and c.parent_id)
        )
        repeats = call.new_chain == "retry" and any(earlier.finish_reason for earlier in tries)
        if not (call.memory and visit.writes and call.purpose == "task") or repeats:
            return call
        messages = whole_history(call, history.calls)[:-1] if call.new_chain == "retry" else call.messages
        said = [message.content for message in news(messages) if message.role == "user"]
        reply, fault = "" if call.reply.tool_calls else call.reply.content, None
        if call.dialect == "completions" and any("\n" in text.strip() for text in said):
            fault = "a raw prompt of several lines is not kept, since nothing tells who said which"
        elif said or reply:
            try:
                await self._run(lambda: visits.observe(self.bank, visit, said, reply))
            except Exception as error:
                fault = f"writing failed: {describe(error)}"
        faults = "; ".join(filter(None, [call.memory.error, fault]))
        return replace(call, memory=replace(call.memory, error=faults)) if fault else call

    async def learn(self, trace: Trace) -> None:
        """From an episode that has just been scored."""
        visit, value = visit_of(trace.episode), reward(trace)
        turns: Sequence[Call] = [call for call in trace.calls if is_turn(call)]
        if visit and visit.writes and turns and value is not None:
            task, replies = brief(turns[0], by_id(trace)), [call.reply for call in turns]
            try:
                await self._run(lambda: visits.learn(self.bank, visit, value, task, replies))
            except Exception as error:
                log.warning("memory learned nothing from episode %s: %s", visit.episode_id, describe(error))

    async def _run(self, work: Callable[[], T]) -> T:
        try:
            return await asyncio.wait_for(asyncio.wrap_future(self._threads.submit(work)), SECONDS)
        except TimeoutError:
            raise TimeoutError(f"memory took over {SECONDS} s") from None


def _continued(draft: Call) -> str | None:
    return draft.parent_id if continues(draft) else None
