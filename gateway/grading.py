"""Calls that grade an episode. They are stored with it, and are no part of it."""

from msgspec.structs import replace

from rolltap.gateway.assignment import with_earlier_messages
from rolltap.gateway.attempt import CallAttempt, Send
from rolltap.gateway.calls import Gateway
from rolltap.gateway.confession.head import LoadedReadouts
from rolltap.gateway.episodes.history import History, prefix_hashes
from rolltap.gateway.types import HEAD_MODEL, Request, RequestError
from rolltap.traces.types import Purpose


async def grade(gateway: Gateway, request: Request, episode_id: str | None, purpose: Purpose, send: Send) -> None:
    """Answer a grading call. Its episode may have ended. It joins no chain, and its own sampling settings hold."""
    if not episode_id:
        raise RequestError("invalid", f"a {purpose} call must name the episode that it grades, as in /e/<episode>/v1")
    if request.n > 1:
        raise RequestError("invalid", f"a {purpose} call has one choice", "n")
    request = gateway.normalise(request)
    route = gateway.routes.get(request.model)
    sampling = route.sampling(request.sampling) if route else request.sampling
    source = gateway.source_for(request)
    if request.model == HEAD_MODEL:
        if not (gateway.head and gateway.head.loaded):
            raise RequestError("not_found", "this gateway has no confession head: start it with --head DIR", "model")
        if isinstance(gateway.head.loaded, LoadedReadouts):
            raise RequestError("invalid", "this head holds no conversation. POST /episodes/<id>/confessions.", "model")
        source = gateway.head.loaded.source

    async with gateway.episodes.use(episode_id) as episode:
        request = with_earlier_messages(request, episode)
        draft = replace(gateway.draft(request, episode.row), purpose=purpose)
        prompt = await source.prompt(draft, request, prefix_hashes(request.messages), History())
        async with CallAttempt(gateway.episodes, episode, source, request, prompt, [sampling], send) as attempt:
            calls = await attempt.sample()
            await gateway.episodes.record(episode, calls)
            await attempt.deliver(calls)
