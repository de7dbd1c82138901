"""The path of one model call. Read `Gateway.call` first: each of its steps leads to the module that does the work."""

import secrets
from contextlib import suppress

from msgspec.structs import replace

from rolltap.gateway.assignment import Assigner, Assignment
from rolltap.gateway.attempt import CallAttempt, Send
from rolltap.gateway.confession.head import Head
from rolltap.gateway.engines.base import Engine, HostedEngine
from rolltap.gateway.episodes.cache import Episodes, LiveEpisode, require_own
from rolltap.gateway.prompts.base import Renderer, Source
from rolltap.gateway.prompts.completions import text_of
from rolltap.gateway.prompts.hosted_source import HostedSource
from rolltap.gateway.prompts.normalise import (
    purpose_of,
    require_known_distribution,
    resolve_sampling,
    without_billing_line,
)
from rolltap.gateway.prompts.token_source import SampledSource
from rolltap.gateway.recall.hooks import MemoryHooks, recall
from rolltap.gateway.routing import RouteModel
from rolltap.gateway.tokens.codec import Codec
from rolltap.gateway.types import ContextOverflow, Request, RequestError
from rolltap.gateway.versions.engine import VersionedEngine
from rolltap.traces.types import Call, Episode, MemoryGrant, Sampling


class Gateway:
    def __init__(self, model: str, codec: Codec | None, engine: Engine | HostedEngine, episodes: Episodes) -> None:
        self.model = model
        self.codec = codec
        self.engine = engine
        self.episodes = episodes
        self.head: Head | None = None  # the confession head. A hosted model takes none
        self.memory: MemoryHooks | None = None
        self.routes: dict[str, RouteModel] = {}  # by the model name that asks for each
        self.versions = engine if isinstance(engine, VersionedEngine) else None  # under `rolltap learn`
        self.source: Source  # the policy's
        if isinstance(engine, HostedEngine):
            self.source = HostedSource(engine)
        else:
            assert codec
            self.source = SampledSource(codec, engine)

    async def call(self, request: Request, episode_id: str | None, send: Send) -> None:
        """Answer one request from an agent. Its reply streams through `send`, and ends only once it is on disk."""
        # 1. Normalise: take out what no prompt may hold.
        request = self.normalise(request)

        # 2. Assign: find the episode, and settle the sampling settings that hold in it.
        async with self._assigner().for_call(request, episode_id) as assignment:
            episode = assignment.episode
            request = assignment.request
            samplings = self._samplings(request, episode)

            # 3. Render: a request that continues an earlier call keeps that call's token ids, and adds the new ones.
            renderer = self._renderer(assignment)
            prompt = await renderer.render(request)
            request_hash = renderer.history.request_hash(prompt.draft)
            if await self.episodes.note_lost_replies(episode, request_hash, renderer.draft, request.repeated):
                prompt = await renderer.render(request)  # a lost reply no longer holds its place in the chain
            await self.episodes.note_arrived_reply(episode, prompt.draft)

            # 4. Recall: add what memory has. The prompt tells what was recalled before, and how much room is left.
            if episode.row.memory:
                request, prompt = await recall(self.memory, episode.row, request, prompt, renderer)

            attempt = CallAttempt(
                self.episodes, episode, renderer.source, request, prompt, samplings, send, request_hash
            )
            try:
                async with attempt:  # which records the calls if they break off
                    # 5. Sample, streaming to the client.
                    calls = await attempt.sample()

                    # 6. Record, and only then finish the reply.
                    if self.memory and episode.row.memory:
                        calls[0] = await self.memory.observe(episode, calls[0], self.episodes.mask)
                    await self.episodes.require_open(episode)
                    await self.episodes.record(episode, calls)
                    if request.prompt is not None and self.codec:
                        self.episodes.unnamed.note_text(text_of(request.prompt, self.codec), calls)
                    await attempt.deliver(calls)
            finally:
                # So that a retry or a next turn that names no episode finds this one.
                request_key = (request.namespace, request_hash)
                self.episodes.unnamed.note_attempt(request_key, episode.row.episode_id, attempt.delivered)
                if assignment.claim:
                    assignment.claim.settle(attempt.delivered)

    async def count(self, request: Request, episode_id: str | None) -> int:
        """Count the tokens in the prompt that `call` would build. Nothing is recorded."""
        request = self.normalise(request)
        async with self._assigner().for_count(request, episode_id) as assignment:
            row = assignment.episode.row
            request = assignment.request
            if request.namespace:
                row = replace(row, memory=row.memory or MemoryGrant(request.namespace))
                require_own(row, request.namespace)
            renderer = self._renderer(assignment)
            if row.memory:
                with suppress(ContextOverflow):  # a prompt that is too long still has a count
                    prompt = await renderer.render(request)
                    request, _ = await recall(self.memory, row, request, prompt, renderer, trial=True)
            return await renderer.count_tokens(request)

    def normalise(self, request: Request) -> Request:
        """Take out what no prompt may hold. Secrets are masked before tokenising, so that no ids spell them."""
        request = without_billing_line(request)
        mask = self.episodes.mask
        if mask and self.codec and isinstance(request.prompt, tuple):
            text = text_of(request.prompt, self.codec)
            if mask.apply(text) != text:
                raise RequestError("invalid", "these token ids spell a secret. Send the prompt as text", "prompt")
        return mask.apply(request)

    def source_for(self, request: Request) -> Source:
        """Return the route that the request's model name asks for, or else the policy."""
        route = self.routes.get(request.model)
        return route.source if route else self.source

    def draft(self, request: Request, episode: Episode) -> Call:
        """Begin a call's row. Rendering adds its prompt, and sampling its reply."""
        route = self.routes.get(request.model)
        side_rules = episode.side_calls or (self.versions.settings.side_rules if self.versions else ())
        return Call(
            call_id=secrets.token_hex(8),
            episode_id=episode.episode_id,
            caller_id=request.caller_id,
            purpose="side" if route else purpose_of(request, side_rules),
            route=route.name if route else None,
            ignored=request.ignored,
            dialect=request.dialect,
            model=route.model if route else self.model,
            requested_model=request.model,
            weight_version=self.versions.serving if self.versions and not route else 0,
            template_options=request.template_options,
            requested_sampling=request.sampling,
        )

    def require_memory(self) -> MemoryHooks:
        if not self.memory:
            raise RequestError("not_found", "this gateway has no memory: start it with --memory FILE")
        return self.memory

    def _assigner(self) -> Assigner:
        return Assigner(self.episodes, self.codec, has_memory=self.memory is not None)

    def _renderer(self, assignment: Assignment) -> Renderer:
        draft = self.draft(assignment.request, assignment.episode.row)
        if self.versions and not draft.route:
            draft = replace(draft, weight_version=_version_of(assignment.episode, self.versions))
        history = assignment.episode.history.of_route(draft.route)
        return Renderer(self.source_for(assignment.request), draft, assignment.hashes, history)

    def _samplings(self, request: Request, episode: LiveEpisode) -> list[Sampling]:
        """Settle each choice's sampling settings. The run's settings are for the policy alone."""
        choices = range(request.n)
        if route := self.routes.get(request.model):
            requested = route.sampling(request.sampling)
            return [resolve_sampling(requested, run=None, position=0, choice=choice) for choice in choices]
        run = episode.row.sampling
        if self.versions and (run is None or run.temperature is None):  # so that the traffic can be trained on
            run = replace(run or Sampling(), temperature=self.versions.settings.temperature, top_p=1.0)
        if request.constraint and not isinstance(self.engine, HostedEngine):
            require_known_distribution(request, run, self.engine)
        # Calls in flight together must get different seeds, so no `await` may come between assignment and this.
        others_in_flight = len(episode.calling) - 1
        position = len(episode.history.calls) + (others_in_flight << 32)
        return [resolve_sampling(request.sampling, run, position, choice) for choice in choices]


def _version_of(episode: LiveEpisode, versions: VersionedEngine) -> int:
    """Keep an episode with one version. After a restart, its recorded calls tell which."""
    earlier = episode.weight_version
    if earlier is None and (last := episode.history.last_call()):
        earlier = last.weight_version
    episode.weight_version = versions.version_for(earlier)
    return episode.weight_version
