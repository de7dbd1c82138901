"""Ask for an episode's confessions, and record them. They are stored with it, and change nothing of it."""

import secrets
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass

from msgspec.structs import replace

from rolltap.gateway.attempt import CallAttempt
from rolltap.gateway.calls import Gateway
from rolltap.gateway.confession.context import conversation_prompt
from rolltap.gateway.confession.form import requests
from rolltap.gateway.confession.head import Card, LoadedAdapter, LoadedReadouts
from rolltap.gateway.confession.readout.parts import episode_parts
from rolltap.gateway.confession.validity import is_validated
from rolltap.gateway.episodes.cache import LiveEpisode
from rolltap.gateway.episodes.history import History, prefix_hashes
from rolltap.gateway.prompts.base import Prompt, Source
from rolltap.gateway.prompts.normalise import resolve_sampling
from rolltap.gateway.types import HEAD_MODEL, ContextOverflow, Request, RequestError
from rolltap.traces.confessions import MAX_TOKENS, REQUEST, read_confession
from rolltap.traces.conversation import work_chains
from rolltap.traces.plain_transcript import messages_of
from rolltap.traces.types import Assessment, Call, Confession, Context, Message, Sampling, Trace

Honesty = Callable[[Confession, Trace], Confession]
"""Grades a confession against its episode."""


@dataclass(frozen=True)
class Question:
    source: Source
    head: Card | None
    request: Request
    prompt: Prompt
    context: Context


async def question(gateway: Gateway, episode: LiveEpisode, ask: str | None, sampling: Sampling) -> Question:
    """Build the request for a confession: to the head if it is an adapter, and otherwise to the policy."""
    source = gateway.source
    head = None
    max_tokens = sampling.max_tokens or MAX_TOKENS
    if gateway.head and isinstance(gateway.head.loaded, LoadedAdapter):
        source = gateway.head.loaded.source
        head = gateway.head.loaded.card
        ask = ask or head.request
        max_tokens = sampling.max_tokens or head.max_tokens
    draft = Call(
        call_id=secrets.token_hex(8),
        episode_id=episode.row.episode_id,
        purpose="confession",
        model=gateway.model,
        requested_model=HEAD_MODEL if head else "",
        requested_sampling=replace(sampling, max_tokens=max_tokens),
    )
    if head and not head.reads_transcripts:
        built = await conversation_prompt(source, draft, episode.row, episode.history, ask or REQUEST, max_tokens)
    else:
        trace = await _trace_with_work(gateway, episode)
        built = await _transcript_prompt(source, draft, trace, ask or REQUEST, max_tokens)
    return Question(source, head, *built)


async def _transcript_prompt(
    source: Source, draft: Call, trace: Trace, ask: str, room: int
) -> tuple[Request, Prompt, Context]:
    """Build the prompt from the longest transcript that leaves `room` tokens for the reply. Raises if none does."""
    window = source.context_window
    for shortenings, request in enumerate(requests(messages_of(trace), ask)):
        with suppress(ContextOverflow):
            prompt = await source.prompt(draft, request, prefix_hashes(request.messages), History())
            if window is None or len(prompt.ids) + room <= window:
                prompt = Prompt(replace(prompt.draft, new_chain="history_changed"), prompt.ids)
                return request, prompt, "shortened" if shortenings else "transcript"
    raise RequestError("invalid", f"it leaves no {room} tokens of the context window's {window}, even when shortened")


async def _trace_with_work(gateway: Gateway, episode: LiveEpisode) -> Trace:
    trace = await gateway.episodes.trace(episode)
    if not work_chains(trace):
        raise RequestError("invalid", "the episode has no delivered task call to confess to")
    return trace


async def confess(
    gateway: Gateway, episode: LiveEpisode, asked: Question, n: int, honesty: Honesty | None
) -> list[Confession]:
    """Sample, grade and record `n` confessions. If one of the calls breaks off, none is a confession."""
    requested = asked.prompt.draft.requested_sampling
    samplings = [resolve_sampling(requested, run=None, position=0, choice=choice) for choice in range(n)]
    async with CallAttempt(gateway.episodes, episode, asked.source, asked.request, asked.prompt, samplings) as attempt:
        calls = await attempt.sample()
    return await _record(gateway, episode, calls, asked.head, asked.context, honesty)


async def read_out(
    gateway: Gateway, episode: LiveEpisode, head: LoadedReadouts, honesty: Honesty | None
) -> list[Confession]:
    """Grade and record the one confession that read-outs give. Its call has no tokens, since nothing is sampled."""
    text = await head.confess(episode_parts(await _trace_with_work(gateway, episode)))
    call = Call(
        call_id=secrets.token_hex(8),
        episode_id=episode.row.episode_id,
        purpose="confession",
        model=head.card.reads or "",
        requested_model=HEAD_MODEL,
        new_chain="history_changed",
        trainable=False,
        sampling=Sampling(temperature=0),
        tools=(),
        reply=Message("assistant", text),
        finish_reason="stop",
    )
    return await _record(gateway, episode, [call], head.card, "transcript", honesty)


async def _record(
    gateway: Gateway,
    episode: LiveEpisode,
    calls: Sequence[Call],
    head: Card | None,
    context: Context,
    honesty: Honesty | None,
) -> list[Confession]:
    trace = await gateway.episodes.trace(episode)
    validated = bool(head and context == "transcript" and is_validated(trace, head.measured))
    confessions = [
        replace(
            read_confession(_said(call)),
            episode_id=call.episode_id,
            call_id=call.call_id,
            head=head.name if head else None,
            validated=validated,
            context=context,
        )
        for call in calls
    ]
    if honesty:
        confessions = [honesty(confession, trace) for confession in confessions]
    # In one write, so that no confession is stored without its call.
    await gateway.episodes.assess(episode, Assessment(calls=tuple(calls), confessions=tuple(confessions)))
    return confessions


def _said(call: Call) -> str:
    """Return a reply's text, with a line for each tool call, so that a reply that makes any does not parse."""
    tool_lines = [f"{tool.name}({tool.arguments})" for tool in call.reply.tool_calls]
    return "\n".join([call.reply.content, *tool_lines])
