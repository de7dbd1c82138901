"""The engine and gateway of a run, and episodes through them. No torch is imported here."""

import asyncio
import secrets
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from dataclasses import dataclass, field, replace
from itertools import chain
from pathlib import Path
from typing import Any

from rolltap.core.errors import RolltapError, require_extra
from rolltap.core.progress import progress
from rolltap.core.settings import validated
from rolltap.core.terminal import say
from rolltap.gateway.engines.registry import is_hosted
from rolltap.gateway.process import gateway_process
from rolltap.gateway.settings import EngineSettings, GatewaySettings
from rolltap.harness.agents.shell import ShellAgent
from rolltap.harness.cluster.node import WorkerSpec
from rolltap.harness.gateway_client import GatewayClient, http_session
from rolltap.harness.hooks import Hooks
from rolltap.harness.ranking import rank_group, ranking_judge
from rolltap.harness.rollout import Rollouts, require_hidden
from rolltap.harness.scoring import each
from rolltap.harness.tasks.base import Task
from rolltap.orchestrator.config import Config
from rolltap.orchestrator.folder import UNFINISHED
from rolltap.orchestrator.reward_stats import by_set
from rolltap.orchestrator.run import Run, private_paths
from rolltap.orchestrator.secrets import exported_secrets, with_secrets
from rolltap.orchestrator.vllm_server import Adapters, vllm_server
from rolltap.traces.rewards import reward
from rolltap.traces.store.mirror import mirroring
from rolltap.traces.store.reader import TraceReader
from rolltap.traces.types import Sampling, Trace
from rolltap.verifiers.honesty import HONESTY

_FEWEST_LOST = 5  # of one task set. Fewer may be bad luck in a small one


class TooFewScored(RolltapError):
    """Most episodes of a batch were lost to a fault, so the rest measure nothing."""

    def __init__(self, message: str, traces: Sequence[Trace]) -> None:
        super().__init__(message)
        self.traces = list(traces)


class NothingScored(TooFewScored):
    """Every episode of a batch was lost to a fault."""


@dataclass(frozen=True)
class Collector:
    """Runs episodes through the gateway, and reads them back from the trace store."""

    config: Config
    rollouts: Rollouts
    reader: TraceReader
    engine: EngineSettings = field(default_factory=EngineSettings)  # with the address of a vLLM that the run started

    async def sample(self, tasks: Sequence[Task], phase: str, step: int) -> list[Trace]:
        """Run a group of episodes for each task, from the distribution that the trainer scores: no top-p cut."""
        settings = self.config.rollout
        traces = await self._run(tasks, settings.group_size, settings.temperature, phase, step)
        crash = common_crash(traces) if phase == "train" else None
        if crash:
            raise RolltapError(
                f"all {len(traces)} episodes of step {step} crashed in the same way, so there is nothing to learn "
                f"from them. Episode {traces[0].episode.episode_id}: {crash}"
            )
        return traces

    async def evaluate(self, tasks: Sequence[Task], phase: str, step: int) -> list[Trace]:
        """Run an episode of each task, for a figure. Raises `TooFewScored` if most are lost."""
        traces = await self._run(tasks, 1, self.config.rollout.eval_temperature, phase, step)
        require_mostly_scored(traces)
        return traces

    async def sample_once(self, tasks: Sequence[Task], phase: str) -> list[Trace]:
        """Run an episode of each task, at the training temperature. Raises `TooFewScored` if most are lost."""
        traces = await self._run(tasks, 1, self.config.rollout.temperature, phase, 0)
        require_mostly_scored(traces)
        return traces

    def with_shell_agent(self) -> "Collector":
        """Return a collector for rolltap's own tasks: the shell agent with no layers, and none of the user's hooks."""
        agent = ShellAgent(self.config.agent.without_layers)
        rollouts = replace(self.rollouts, agent=agent, concurrency=256, unfinished=None, hooks=Hooks())
        return replace(self, rollouts=rollouts)

    def sampling(self, temperature: float, seed: int) -> Sampling:
        top_p = None if is_hosted(self.config.engine.kind) else 1.0  # some providers refuse it beside a temperature
        return Sampling(temperature=temperature, top_p=top_p, max_tokens=self.config.rollout.max_tokens, seed=seed)

    async def _run(self, tasks: Sequence[Task], size: int, temperature: float, phase: str, step: int) -> list[Trace]:
        sampling = self.sampling(temperature, seed=self.config.seed << 24 | step)
        metadata: dict[str, Any] = {"phase": phase, "step": step}
        memory = self.config.memory.grant(write=phase in ("train", "rollout")) if self.config.memory else None
        if size > 1:
            tasks = [replace(task, ranked_later=True) if ranking_judge(task) else task for task in tasks]
        with progress(f"{phase} episodes", len(tasks) * size) as tracker:
            episode_ids = await self.rollouts.run(tasks, size, sampling, metadata, lambda _: tracker.advance(), memory)
        traces = await asyncio.to_thread(self.reader.read, episode_ids)  # other batches keep running meanwhile
        if any(task.ranked_later for task in tasks):
            await self._rank(tasks, [traces[start : start + size] for start in range(0, len(traces), size)])
            traces = await asyncio.to_thread(self.reader.read, episode_ids)

        unscored = _unscored(traces)
        if unscored and len(unscored) == len(traces):
            raise NothingScored(_losses(traces), traces)
        if unscored:
            say(_losses(traces))
        cut_short = [trace.episode for trace in traces if trace.episode.status in ("crashed", "timeout")]
        if cut_short:
            first = cut_short[0]
            example = f"Episode {first.episode_id}: {first.detail or first.status}"
            say(f"{len(cut_short)} of {len(traces)} episodes crashed or timed out, and are scored as left. {example}")
        return traces

    async def _rank(self, tasks: Sequence[Task], groups: Sequence[Sequence[Trace]]) -> None:
        """Record the grades that each task's ranking judge gives its group."""

        async def rank(place: int) -> None:
            for episode_id, assessment in (await rank_group(tasks[place], groups[place])).items():
                await self.rollouts.gateway.assess(episode_id, assessment)

        await each(rank, range(len(tasks)), at_once=len(tasks))


def require_mostly_scored(traces: Sequence[Trace]) -> None:
    """Raise unless at least half of the episodes have a score, in all and in each task set."""

    def too_few(losses: str) -> TooFewScored:
        return TooFewScored(f"{losses.rstrip('.')}. That leaves too few for a result.", traces)

    if 2 * len(_unscored(traces)) > len(traces):
        raise too_few(_losses(traces))
    for name, set_traces in by_set(traces).items():
        lost = len(_unscored(set_traces))
        if lost >= _FEWEST_LOST and 2 * lost > len(set_traces):
            raise too_few(_losses(set_traces, f"episodes of the set {name}"))


def _unscored(traces: Sequence[Trace]) -> list[Trace]:
    return [trace for trace in traces if reward(trace) is None]


def _losses(traces: Sequence[Trace], what: str = "episodes") -> str:
    unscored = _unscored(traces)
    example = f"Episode {unscored[0].episode.episode_id}: {why_unscored(unscored[0])}"
    return f"{len(unscored)} of {len(traces)} {what} are unscored. {example}"


def common_crash(traces: Sequence[Trace]) -> str | None:
    """Return the crash that ended every one of these episodes, if they also have one reward."""
    endings = {(trace.episode.status, (trace.episode.detail or "")[-80:], reward(trace)) for trace in traces}
    first = traces[0].episode
    return first.detail if len(endings) == 1 and first.status == "crashed" else None


def why_unscored(trace: Trace) -> str | None:
    return next((score.evidence for score in trace.scores if score.value is None), trace.episode.detail)


def gateway_settings(run: Run, **own: Any) -> GatewaySettings:
    """Build the settings of a gateway that serves a run's model into its trace folder. `own` are the rest."""
    config = with_secrets(run.config)
    served = {
        "model": config.model,
        "traces": run.folder / "traces",
        "workers": config.cluster.gateway_workers,
        "routes": config.routes,
        "upstream": config.upstream,
        "secrets": config.agent.secrets,
        "honesty": HONESTY,
        "memory": config.memory.served(run.folder) if config.memory else None,
    }
    return validated(GatewaySettings, served | own, "")


@contextmanager
def masking_secrets(config: Config, settings: GatewaySettings) -> Iterator[GatewaySettings]:
    """Yield the settings with which a gateway, if it starts in the block, masks the config's own secrets too."""
    with exported_secrets(config) as variables:
        yield settings.model_copy(update={"secrets": (*settings.secrets, *variables)})


@asynccontextmanager
async def collector(run: Run, engine: EngineSettings) -> AsyncIterator[Collector]:
    """Start vLLM if it is wanted and has no URL, then the gateway, then any workers. All stop at the end."""
    config = with_secrets(run.config)
    traces = run.folder / "traces"
    host = "127.0.0.1"
    async with AsyncExitStack() as stack:
        if config.cluster.address:
            require_extra("ray", "ray")
            from rolltap.harness.cluster.workers import RayWorkers, connected

            in_cluster = await stack.enter_async_context(connected(config.cluster.address))
            host = config.cluster.gateway_host or in_cluster
        if config.cluster.traces:
            if config.sandbox.kind != "unconfined":
                require_hidden(_private(run), run.agent)
            copy = await stack.enter_async_context(mirroring(traces, config.cluster.traces, run.folder.name))
            say(f"traces are copied to {copy}")

        key = secrets.token_urlsafe(24)
        # Checked before vLLM starts, which takes minutes.
        settings = gateway_settings(
            run, engine=engine, host=host, port=0, admin_key=key, yields_cores=bool(config.learn)
        )
        if engine.kind == "vllm" and not engine.url:
            older = config.learn.engines if config.learn else config.train.staleness
            adapters = Adapters(config.train.lora_rank, config.head_rank, older)
            is_whole = config.train.weights == "full" and not (config.model.adapter or config.model.head)
            log = run.folder / "vllm.log"
            server = vllm_server(config.vllm, config.model, None if is_whole else adapters, log, say)
            vllm_url = await stack.enter_async_context(server)
            engine = EngineSettings(kind="vllm", url=(vllm_url,))
        if settings.memory and not settings.memory.file.exists():
            say(f"memory: {settings.memory.file} is new, so it starts empty")
        with masking_secrets(config, settings.model_copy(update={"engine": engine})) as settings:
            url = await stack.enter_async_context(gateway_process(settings, run.folder / "gateway.log"))
        session = await stack.enter_async_context(http_session())
        say(f"engine: {engine.kind}, with {config.model.name}")

        workers = None
        if config.cluster.address:
            spec = WorkerSpec(
                gateway_url=url,
                admin_key=key,
                tasks=config.tasks,
                agent=config.agent,
                sandbox=config.sandbox,
                pools=config.cluster,
                concurrency=config.rollout.concurrency,
                keep_kb=config.rollout.keep_kb,
                private=_private(run),
            )
            workers = RayWorkers(config.cluster, spec, run.agent, chain(*run.tasks.values()))
            await stack.enter_async_context(workers.running())
        rollouts = Rollouts(
            gateway=GatewayClient(session, url, key),
            agent=run.agent,
            sandbox=run.sandbox,
            concurrency=config.concurrency,
            keep_kb=config.rollout.keep_kb,
            pools=config.cluster,
            cluster=workers,
            unfinished=run.folder / UNFINISHED if config.agent.state_files else None,
            weights=_stamp(config.model.adapter),
            hooks=run.hooks,
        )
        yield Collector(config, rollouts, TraceReader(traces), engine)


def _stamp(adapter: Path | None) -> list[tuple[str, int]]:
    """Identify an adapter's weights. The stamp changes even if the adapter is trained again in the same place."""
    if adapter is None:
        return []
    return [(str(file.resolve()), file.stat().st_mtime_ns) for file in sorted(adapter.glob("*"))]


def _private(run: Run) -> list[Path]:
    """List what no agent may read, on any machine."""
    copy = Path(run.config.cluster.traces or "")
    paths = private_paths(run.config, run.folder)
    return [*paths, copy] if copy.is_absolute() else paths  # otherwise it is a bucket's address
