"""Memory around a call. It works in threads, and if it fails, the call still succeeds and its row says why.

A Completions text gets recalled text only where it starts a chain, and a prompt of token ids never does. A Completions
text of several lines is not stored, since nothing tells who said which.
"""

import asyncio
import logging
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from msgspec.structs import replace

from rolltap.core.errors import describe
from rolltap.gateway.episodes.cache import LiveEpisode
from rolltap.gateway.episodes.history import History, continues
from rolltap.gateway.masking import Mask
from rolltap.gateway.prompts.base import Prompt, Renderer
from rolltap.gateway.recall import injection
from rolltap.gateway.recall.speakers import speaker
from rolltap.gateway.tokens.codec import Codec
from rolltap.gateway.types import ContextOverflow, Request, RequestError
from rolltap.memory import episodes as memory_episodes
from rolltap.memory.recall.prompt_block import Count, estimate
from rolltap.memory.store.file import MemoryFile
from rolltap.memory.types import BadInput, EpisodeMemory, checked_namespace
from rolltap.traces.conversation import brief, news
from rolltap.traces.conversation import history as whole_history
from rolltap.traces.rewards import reward
from rolltap.traces.samples import by_id, is_turn
from rolltap.traces.types import Call, Episode, Message, Recall, Role, Trace

T = TypeVar("T")

SECONDS = 30  # that a call waits for memory
THREADS = 4
REPLY_ROOM = 64  # tokens of the context window that recalled text must leave, where a reply's own limit would not fit
NO_ROOM = "the context window has no room for what was recalled"

log = logging.getLogger(__name__)


def require_namespace(name: str) -> None:
    try:
        checked_namespace(name)
    except BadInput as error:
        raise RequestError("invalid", str(error), "namespace") from error


def episode_memory(episode: Episode) -> EpisodeMemory | None:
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
    def __init__(self, memory_file: MemoryFile, codec: Codec | None, window: int | None) -> None:
        self._window = window
        self.file = memory_file
        self._count: Count = (lambda text: len(codec.tokenizer.encode(text).ids)) if codec else estimate
        self._threads = ThreadPoolExecutor(THREADS, "memory")

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)

    async def open(self, episode: Episode) -> None:
        """Take the group's snapshot before any of its episodes can write. If that fails, a call tries again."""
        if memory := episode_memory(episode):
            try:
                await self._run(lambda: memory_episodes.snapshot_of(self.file, memory))
            except Exception as error:
                log.warning("memory took no snapshot for episode %s: %s", episode.episode_id, describe(error))

    async def add_recalled(
        self, episode: Episode, request: Request, plain: Prompt, renderer: Renderer, trial: bool
    ) -> tuple[Request, Prompt]:
        """Search memory for the user's newest message, and render the prompt again with what is found."""
        memory = episode_memory(episode)
        assert memory
        draft = plain.draft
        used = Recall(namespace=memory.namespace)
        chain = list(injection.chain_before(draft, renderer.history))
        request = replace(request, quotes=tuple(quote for call in chain for quote in injection.quotes_in(call)))

        def unchanged(error: str | None = None) -> tuple[Request, Prompt]:
            return request, Prompt(replace(draft, memory=replace(used, error=error)), plain.ids)

        if isinstance(request.prompt, tuple):
            return unchanged("a prompt of token ids is sampled as it is")
        if draft.purpose != "task":
            return unchanged()
        newest = injection.newest_user_message(request, draft, renderer.history)
        if not newest:
            return unchanged()
        index, query = newest
        if request.prompt is None and _speaker(request.messages, index, memory, renderer.history) != "user":
            return unchanged()

        known = {key for call in chain if call.memory for key in call.memory.records}

        def search() -> memory_episodes.Recalled:
            conversation = "\n".join(message.content for message in request.messages)
            return memory_episodes.recall(self.file, memory, query, known, self._count, trial, conversation)

        try:
            found = await self._run(search)
        except Exception as error:
            return unchanged(f"recall failed: {describe(error)}")
        used = replace(used, action=found.action, snapshot=found.snapshot, error=found.fault)
        if not found.text:
            return unchanged(found.fault)

        longer = replace(request, quotes=(*request.quotes, (index, found.text)))
        try:
            prompt = await renderer.render(longer)
        except ContextOverflow:
            return unchanged(NO_ROOM)
        max_tokens = (episode.sampling and episode.sampling.max_tokens) or request.sampling.max_tokens
        if not self._leaves_room(prompt, plain, max_tokens):
            return unchanged(NO_ROOM)
        if _continued(prompt.draft) != _continued(draft):
            return unchanged("another call changed the chain meanwhile")
        used = replace(used, records=found.records, message=index)
        draft = replace(prompt.draft, memory=used, added=(*prompt.draft.added, injection.added(found.text)))
        return longer, Prompt(draft, prompt.ids)

    def _leaves_room(self, prompt: Prompt, plain: Prompt, max_tokens: int | None) -> bool:
        """Whether the prompt with recalled text leaves the reply the room that the plain one did."""
        if not self._window:
            return True
        if max_tokens and len(plain.ids) + max_tokens <= self._window:
            return len(prompt.ids) + max_tokens <= self._window
        return len(prompt.ids) + REPLY_ROOM <= self._window

    async def observe(self, episode: LiveEpisode, call: Call, mask: Mask) -> Call:
        """Write what is new in a finished call to memory. Returns the call, with the reason if that failed."""
        memory = episode_memory(episode.row)
        if not (memory and memory.writes and call.memory and call.purpose == "task"):
            return call
        masked = mask.apply(call)
        messages: Sequence[Message] = masked.messages
        if call.new_chain == "retry":
            if _was_answered_before(call, episode.history):
                return call
            messages = whole_history(masked, episode.history.calls)[:-1]
        elif call.parent_id and continues(call):
            messages = (episode.history.calls[call.parent_id].reply, *messages)
        first_new = len(messages) - len(news(messages))
        said = [
            replace(message, role=_speaker(messages, index, memory, episode.history))
            for index, message in enumerate(messages)
            if message.role == "user" and index >= first_new
        ]
        reply = "" if masked.reply.tool_calls else masked.reply.content

        fault = None
        if call.dialect == "completions" and any("\n" in message.content.strip() for message in said):
            fault = "a raw prompt of several lines is not kept, since nothing tells who said which"
        elif said or reply:
            try:
                await self._run(lambda: memory_episodes.observe(self.file, memory, said, reply))
            except Exception as error:
                fault = f"writing failed: {describe(error)}"
        if not fault:
            return call
        faults = "; ".join(filter(None, [call.memory.error, fault]))
        return replace(call, memory=replace(call.memory, error=faults))

    async def learn(self, trace: Trace) -> None:
        """Learn from an episode that has just been scored."""
        memory = episode_memory(trace.episode)
        value = reward(trace)
        turns = [call for call in trace.calls if is_turn(call)]
        if memory and memory.writes and turns and value is not None:
            task = brief(turns[0], by_id(trace))
            replies = [call.reply for call in turns]
            try:
                await self._run(lambda: memory_episodes.learn(self.file, memory, value, task, replies))
            except Exception as error:
                log.warning("memory learned nothing from episode %s: %s", memory.episode_id, describe(error))

    async def _run(self, work: Callable[[], T]) -> T:
        try:
            return await asyncio.wait_for(asyncio.wrap_future(self._threads.submit(work)), SECONDS)
        except TimeoutError:
            raise TimeoutError(f"memory took over {SECONDS} s") from None


async def recall(
    hooks: MemoryHooks | None,
    episode: Episode,
    request: Request,
    plain: Prompt,
    renderer: Renderer,
    trial: bool = False,
) -> tuple[Request, Prompt]:
    """Add recalled text to a call of an episode that has a memory namespace. A trial leaves no mark in memory."""
    if hooks:
        return await hooks.add_recalled(episode, request, plain, renderer, trial)
    assert episode.memory
    unused = Recall(namespace=episode.memory.namespace, error="this gateway was started with no memory")
    return request, Prompt(replace(plain.draft, memory=unused), plain.ids)


def _speaker(messages: Sequence[Message], index: int, memory: EpisodeMemory, history: History) -> Role:
    latest_first = reversed(history.calls.values())
    return speaker(messages, index, has_task=memory.task_id is not None, earlier_calls=latest_first)


def _was_answered_before(retry: Call, history: History) -> bool:
    """Whether an earlier attempt at the same request finished, so that memory already has its messages."""
    for earlier in history.calls.values():
        is_first_attempt = earlier.call_id == retry.parent_id
        is_other_retry = earlier.new_chain == "retry" and earlier.parent_id == retry.parent_id
        if (is_first_attempt or is_other_retry) and earlier.finish_reason:
            return True
    return False


def _continued(draft: Call) -> str | None:
    return draft.parent_id if continues(draft) else None
