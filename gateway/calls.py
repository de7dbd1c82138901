"""The path of one call: find its prompt, sample, parse, record, and only then finish the reply."""

import asyncio
import hashlib
import secrets
from collections.abc import Awaitable, Callable, Sequence
from contextlib import aclosing, suppress
from dataclasses import dataclass

from msgspec.structs import replace

from rolltap.gateway.engines.base import Engine, EngineError, Generation
from rolltap.gateway.episodes import Episodes, LiveEpisode
from rolltap.gateway.history import Prompt, trail
from rolltap.gateway.tokens.codec import Codec
from rolltap.gateway.tokens.reply import Reply
from rolltap.gateway.types import ContextOverflow, Delta, Event, Finished, Refusal, Request
from rolltap.traces.errors import describe
from rolltap.traces.types import Call, Sampling
from rolltap.traces.writer import RecordError

Send = Callable[[Event], Awaitable[None]]
"""Hands an event to the client. Raises ConnectionError if the client has gone."""


@dataclass
class Gateway:
    model: str
    codec: Codec
    engine: Engine
    episodes: Episodes

    async def call(self, request: Request, episode_id: str | None, send: Send) -> None:
        hashes = trail(request.messages)
        if episode_id is None:
            replies = [(key, m) for key, m in zip(hashes, request.messages, strict=True) if m.role == "assistant"]
            episode_id = await self.episodes.unnamed(replies)
        async with self.episodes.use(episode_id, create=True) as episode:
            if episode.row.status != "open":
                raise Refusal("ended", f"episode {episode_id} has ended")
            task = asyncio.current_task()
            assert task
            episode.calling.add(task)
            try:
                self.codec.refuse_oversized(request, self.engine.context_window)
                await self._answer(
                    request, hashes[-1], episode.history.prompt(request, hashes, self.codec), episode, send
                )
            except Refusal as refusal:
                episode.refusal = str(refusal)
                raise
            except asyncio.CancelledError:
                if episode.row.status == "open":
                    raise
                task.uncancel()
                raise Refusal("ended", f"episode {episode_id} has ended") from None
            finally:
                episode.calling.discard(task)

    async def _answer(self, request: Request, asked: str, prompt: Prompt, episode: LiveEpisode, send: Send) -> None:
        room = self.engine.context_window - len(prompt.ids)
        if room < 1:
            raise ContextOverflow(len(prompt.ids), self.engine.context_window)
        drafts = self._drafts(request, prompt, episode, room)
        replies = [Reply(self.codec, request, self.codec.opens_reasoning(prompt.ids)) for _ in drafts]

        def calls(**facts: object) -> list[Call]:
            return [replace(_filled(d, reply, asked), **facts) for d, reply in zip(drafts, replies, strict=True)]

        try:
            await _all_or_none(
                [self._sample(prompt, drafts[i].sampling, replies[i], i, send) for i in range(request.n)]
            )
            finished = calls()
            await self.episodes.record(episode, finished)
            await send(Finished(tuple(finished)))
        except (asyncio.CancelledError, ConnectionError):
            with suppress(RecordError):  # the writer has logged it, and there is no client to tell
                await self.episodes.record(episode, calls(status="undelivered"))
            raise
        except Exception as error:
            episode.failure = describe(error)
            with suppress(RecordError):
                await self.episodes.record(episode, calls(status="failed", error=episode.failure))
            raise Refusal("failed", episode.failure) from error

    async def _sample(self, prompt: Prompt, sampling: Sampling, reply: Reply, choice: int, send: Send) -> None:
        assert sampling.max_tokens and sampling.temperature is not None and sampling.top_p is not None
        generation = Generation(
            prompt.ids, sampling.max_tokens, self.codec.stop_ids, sampling.temperature, sampling.top_p, sampling.seed
        )
        async with aclosing(self.engine.generate(generation)) as stream:
            async for tokens in stream:
                for part in reply.feed(tokens):
                    await send(Delta(choice, part))
                if reply.finish:
                    return
        raise EngineError(f"the engine's reply broke off after {len(reply.ids)} tokens")

    def _drafts(self, request: Request, prompt: Prompt, episode: LiveEpisode, room: int) -> list[Call]:
        """A row for each choice, with all but the reply. Later choices share the first one's prompt."""
        parent, earlier = prompt.parent, len(episode.history.calls)
        first = Call(
            call_id=secrets.token_hex(8),
            episode_id=episode.row.episode_id,
            parent_id=parent.call_id if parent else None,
            new_chain=prompt.new_chain,
            shared_tokens=prompt.shared_tokens,
            prompt_ids=tuple(prompt.ids[prompt.shared_tokens :]),
            shared_messages=prompt.shared_messages,
            messages=request.messages[prompt.shared_messages :],
            added=self.codec.added(request) if prompt.rendered_whole else (),
            tools=None if parent and episode.history.tools_of(parent) == request.tools else request.tools,
            ignored=self.codec.ignored(request),
            dialect=request.dialect,
            model=self.model,
            requested_model=request.model,
            tokenizer_hash=self.codec.tokenizer_hash,
            template_hash=self.codec.template_hash,
            template_options=request.template_options,
            requested_sampling=request.sampling,
        )
        sibling = replace(first, parent_id=first.call_id, new_chain="choice", tools=None, added=())
        sibling = replace(sibling, shared_tokens=len(prompt.ids), prompt_ids=())
        sibling = replace(sibling, shared_messages=len(request.messages), messages=())
        drafts = [first, *(replace(sibling, call_id=secrets.token_hex(8)) for _ in range(1, request.n))]
        earlier += (len(episode.calling) - 1) << 32  # calls in flight together must not draw the same numbers
        return [
            replace(draft, sampling=resolve_sampling(request.sampling, episode.row.sampling, room, earlier, choice))
            for choice, draft in enumerate(drafts)
        ]


def resolve_sampling(asked: Sampling, run: Sampling | None, room: int, place: int, choice: int) -> Sampling:
    """The run's settings win over the agent's. Token limits all hold, so the lowest does."""
    run = run or Sampling()
    seed = asked.seed if run == Sampling() else None  # an agent's fixed seed would make a group's episodes alike
    if run.seed is not None:
        seed = _derived(run.seed, place)
    return Sampling(
        temperature=next(value for value in (run.temperature, asked.temperature, 1.0) if value is not None),
        top_p=next(value for value in (run.top_p, asked.top_p, 1.0) if value is not None),
        max_tokens=min(limit for limit in (run.max_tokens, asked.max_tokens, room) if limit is not None),
        seed=_derived(seed, choice) if seed is not None and choice else seed,
        stop=asked.stop,
    )


def _derived(seed: int, index: int) -> int:
    return int.from_bytes(hashlib.sha256(f"{seed}/{index}".encode()).digest()[:7])


def _filled(draft: Call, reply: Reply, asked: str) -> Call:
    message = reply.message()
    return replace(
        draft,
        sampled_ids=tuple(reply.ids),
        logprobs=tuple(reply.logprobs),
        weight_version=reply.weight_version,
        reply=message,
        finish_reason=reply.finish,
        malformed=reply.parser.malformed,
        history_hash=trail([message], asked)[0],
    )


async def _all_or_none(work: Sequence[Awaitable[None]]) -> None:
    """Run together. When one fails, the others are cancelled."""
    if len(work) == 1:
        return await work[0]
    tasks = [asyncio.ensure_future(item) for item in work]
    try:
        await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
