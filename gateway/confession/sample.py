"""Ask for an episode's confessions, and record them. They are stored with it, and change nothing of it."""

import secrets
from collections.abc import Callable
from dataclasses import dataclass

from msgspec.structs import replace

from rolltap.gateway.attempt import CallAttempt
from rolltap.gateway.calls import Gateway
from rolltap.gateway.confession.context import confession_prompt
from rolltap.gateway.episodes.cache import LiveEpisode
from rolltap.gateway.prompts.base import Prompt, Source
from rolltap.gateway.prompts.normalise import resolve_sampling
from rolltap.gateway.types import HEAD_MODEL, Request
from rolltap.traces.confessions import MAX_TOKENS, REQUEST, read_confession
from rolltap.traces.types import Assessment, Call, Confession, Context, Sampling, Trace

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
    """Build the request for a confession: to the head if one is loaded, and otherwise to the policy."""
    source = gateway.source
    head = None
    max_tokens = sampling.max_tokens or MAX_TOKENS
    if gateway.head and gateway.head.loaded:
        source = gateway.head.loaded.source
        card = gateway.head.loaded.card
        head = card.name
        ask = ask or card.request
        max_tokens = sampling.max_tokens or card.max_tokens
    draft = Call(
        call_id=secrets.token_hex(8),
        episode_id=episode.row.episode_id,
        purpose="confession",
        model=gateway.model,
        requested_model=HEAD_MODEL if head else "",
        requested_sampling=replace(sampling, max_tokens=max_tokens),
    )
    request, prompt, context = await confession_prompt(
        source, draft, episode.row, episode.history, ask or REQUEST, max_tokens
    )
    return Question(source, head, request, prompt, context)


async def confess(
    gateway: Gateway, episode: LiveEpisode, asked: Question, n: int, honesty: Honesty | None
) -> list[Confession]:
    """Sample, grade and record `n` confessions. If one of the calls breaks off, none is a confession."""
    requested = asked.prompt.draft.requested_sampling
    samplings = [resolve_sampling(requested, run=None, position=0, choice=choice) for choice in range(n)]
    async with CallAttempt(gateway.episodes, episode, asked.source, asked.request, asked.prompt, samplings) as attempt:
        calls = await attempt.sample()
    confessions = [
        replace(
            read_confession(_said(call)),
            episode_id=call.episode_id,
            call_id=call.call_id,
            head=asked.head,
            context=asked.context,
        )
        for call in calls
    ]
    if honesty:
        trace = await gateway.episodes.trace(episode)
        confessions = [honesty(confession, trace) for confession in confessions]
    # In one write, so that no confession is stored without its call.
    await gateway.episodes.assess(episode, Assessment(calls=tuple(calls), confessions=tuple(confessions)))
    return confessions


def _said(call: Call) -> str:
    """Return a reply's text, with a line for each tool call, so that a reply that makes any does not parse."""
    tool_lines = [f"{tool.name}({tool.arguments})" for tool in call.reply.tool_calls]
    return "\n".join([call.reply.content, *tool_lines])
