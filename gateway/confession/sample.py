"""Ask for an episode's confessions, and record them. They are stored with it, and change nothing of it."""

import asyncio
import secrets
from collections.abc import Callable
from contextlib import aclosing, suppress
from dataclasses import dataclass

from msgspec.structs import replace

from rolltap.core.errors import describe
from rolltap.gateway.calls import Gateway, all_or_none, further_choice
from rolltap.gateway.confession.context import confession_prompt
from rolltap.gateway.episodes.cache import LiveEpisode
from rolltap.gateway.prompts.base import Answer, Prompt, Source
from rolltap.gateway.prompts.normalise import resolve_sampling
from rolltap.gateway.types import HEAD_MODEL, Request
from rolltap.traces.confessions import MAX_TOKENS, REQUEST, read_confession
from rolltap.traces.store.writer import RecordError
from rolltap.traces.types import Assessment, Call, CallStatus, Confession, Context, Sampling, Trace

Honesty = Callable[[Confession, Trace], Confession]
"""Grades a confession against its episode."""


@dataclass(frozen=True)
class Question:
    source: Source
    head: str | None
    request: Request
    prompt: Prompt
    context: Context


async def question(gateway: Gateway, episode: LiveEpisode, ask: str | None, sampling: Sampling) -> Question:
    """For the head if there is one, and otherwise for the policy."""
    source, head, room = gateway.source, None, sampling.max_tokens or MAX_TOKENS
    if loaded := gateway.head and gateway.head.loaded:
        source, head, ask = loaded.source, loaded.card.name, ask or loaded.card.request
        room = sampling.max_tokens or loaded.card.max_tokens
    draft = Call(
        call_id=secrets.token_hex(8),
        episode_id=episode.row.episode_id,
        purpose="confession",
        model=gateway.model,
        requested_model=HEAD_MODEL if head else "",
        requested_sampling=replace(sampling, max_tokens=room),
    )
    request, prompt, context = await confession_prompt(
        source, draft, episode.row, episode.history, ask or REQUEST, room
    )
    return Question(source, head, request, prompt, context)


async def confess(
    gateway: Gateway, episode: LiveEpisode, asked: Question, n: int, honesty: Honesty | None
) -> list[Confession]:
    """If one of the `n` calls breaks off, none is a confession."""
    answers = [asked.source.answer(asked.request, _choice(asked, index)) for index in range(n)]
    try:
        await all_or_none([_drain(answer) for answer in answers])
    except (Exception, asyncio.CancelledError) as error:
        status: CallStatus = "failed" if isinstance(error, Exception) else "undelivered"
        with suppress(RecordError):  # the writer has logged it
            rows = [replace(answer.row(), status=status, error=describe(error)) for answer in answers]
            await gateway.episodes.record(episode, rows)
        raise
    calls = tuple(answer.row() for answer in answers)
    place = {"episode_id": episode.row.episode_id, "head": asked.head, "context": asked.context}
    confessions = [replace(read_confession(_said(call)), call_id=call.call_id, **place) for call in calls]
    if honesty:
        trace = await gateway.episodes.trace(episode)
        confessions = [honesty(confession, trace) for confession in confessions]
    await gateway.episodes.assess(episode, Assessment(calls=calls, confessions=tuple(confessions)))
    return confessions


def _choice(asked: Question, index: int) -> Prompt:
    draft = further_choice(asked.prompt) if index else asked.prompt.draft
    sampling = asked.source.completed(resolve_sampling(draft.requested_sampling, None, 0, index), asked.prompt)
    return Prompt(replace(draft, sampling=sampling), asked.prompt.ids)


def _said(call: Call) -> str:
    """A tool call is no line of a confession, so one that makes any does not parse."""
    return "\n".join([call.reply.content, *(f"{tool.name}({tool.arguments})" for tool in call.reply.tool_calls)])


async def _drain(answer: Answer) -> None:
    async with aclosing(answer.parts()) as stream:
        async for _ in stream:
            pass
