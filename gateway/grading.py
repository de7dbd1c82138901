"""Calls that grade an episode. They are stored with it, and are no part of it."""

import asyncio
from contextlib import aclosing, suppress

from msgspec.structs import replace

from rolltap.core.errors import describe
from rolltap.gateway.calls import Gateway, Send, with_earlier_messages
from rolltap.gateway.episodes.history import History, trail
from rolltap.gateway.prompts.base import Prompt
from rolltap.gateway.types import HEAD_MODEL, Delta, Finished, Request, RequestError, Started
from rolltap.traces.store.writer import RecordError
from rolltap.traces.types import Call, Purpose


async def grade(gateway: Gateway, request: Request, episode_id: str | None, purpose: Purpose, send: Send) -> None:
    """The episode may have ended. The call has no parent, and its own sampling settings hold."""
    if not episode_id:
        raise RequestError("invalid", f"a {purpose} call must name the episode that it grades, as in /e/<episode>/v1")
    if request.n > 1:
        raise RequestError("invalid", f"a {purpose} call has one choice", "n")
    request = gateway.prepared(request)
    route = gateway.routes.get(request.model)
    source, episodes = gateway.source_for(request), gateway.episodes
    if request.model == HEAD_MODEL:
        if not (loaded := gateway.head and gateway.head.loaded):
            raise RequestError("not_found", "this gateway has no confession head: start it with --head DIR", "model")
        source = loaded.source
    async with episodes.use(episode_id) as episode:
        request = with_earlier_messages(request, episode)
        draft = replace(gateway.draft(request, episode.row), purpose=purpose)
        prompt = await source.prompt(draft, request, trail(request.messages), History())
        sampling = route.sampling(request.sampling) if route else request.sampling
        draft = replace(prompt.draft, sampling=source.completed(sampling, prompt))
        answer = source.answer(request, Prompt(draft, prompt.ids))
        unsent = [Started(episode_id, draft.call_id, draft.prompt_tokens)]

        async def broken_off(call: Call) -> None:
            with suppress(RecordError):  # the writer has logged it
                await episodes.record(episode, [call])

        try:
            async with aclosing(answer.parts()) as stream:
                async for parts in stream:
                    if unsent:
                        await send(unsent.pop())
                    for part in parts:
                        await send(Delta(0, part))
            await episodes.record(episode, [finished := answer.row()])
            await send(Finished((finished,)))
        except (asyncio.CancelledError, ConnectionError):
            await broken_off(replace(answer.row(), status="undelivered"))
            raise
        except Exception as error:
            refusal = error if isinstance(error, RequestError) else RequestError("failed", describe(error))
            await broken_off(replace(answer.row(), status="failed", error=str(refusal)))
            raise refusal from None if refusal is error else error
