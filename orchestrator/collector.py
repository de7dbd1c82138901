"""The engine and gateway of a run, and episodes through them. No torch is imported here."""

import asyncio
import secrets
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Any

from rolltap.core.errors import RolltapError, require_extra
from rolltap.core.settings import validated
from rolltap.core.terminal import say
from rolltap.gateway.engines.registry import is_hosted
from rolltap.gateway.process import gateway_process
from rolltap.gateway.settings import EngineSettings, GatewaySettings
from rolltap.harness.agents.shell import ShellAgent
from rolltap.harness.cluster.node import WorkerSpec
from rolltap.harness.gateway_client import GatewayClient, http_session
from rolltap.harness.hooks import Hooks
from rolltap.harness.rollout import Rollouts, require_hidden
from rolltap.harness.tasks.base import Task
from rolltap.orchestrator.config import Config
from rolltap.orchestrator.folder import UNFINISHED
from rolltap.orchestrator.progress import counting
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

    async def sample(self, tasks: Sequence[Task], phase: str, step: int) -> list[Trace]:
        """A group for each task, from the distribution that the trainer scores: no top-p cut."""
        traces = await self._run(tasks, self.config.rollout.group_size, self.config.rollout.temperature, phase, step)
        if phase == "train" and (crash := common_crash(traces)):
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

    async def play(self, tasks: Sequence[Task], phase: str) -> list[Trace]:
        """As `evaluate`, but sampled as in training."""
        traces = await self._run(tasks, 1, self.config.rollout.temperature, phase, 0)
        require_mostly_scored(traces)
        return traces

    def with_shell_agent(self) -> "Collector":
        """For rolltap's own tasks: the built-in shell agent with no layers, and none of the user's hooks."""
        agent = ShellAgent(self.config.agent.without_layers)
        rollouts = replace(self.rollouts, agent=agent, concurrency=256, unfinished=None, hooks=Hooks())
        return replace(self, rollouts=rollouts)

    def sampling(self, temperature: float, seed: int) -> Sampling:
        top_p = None if is_hosted(self.config.engine.kind) else 1.0  # some providers refuse it beside a temperature
        return Sampling(temperature=temperature, top_p=top_p, max_tokens=self.config.rollout.max_tokens, seed=seed)

    async def _run(self, tasks: Sequence[Task], size: int, temperature: float, phase: str, step: int) -> list[Trace]:
        sampling = self.sampling(temperature, self.config.seed << 24 | step)
        metadata: dict[str, Any] = {"phase": phase, "step": step}
        memory = self.config.memory.grant(write=phase in ("train", "rollout")) if self.config.memory else None
        with counting(f"{phase} episodes", len(tasks) * size) as advance:
            episode_ids = await self.rollouts.run(tasks, size, sampling, metadata, lambda _: advance(), memory)
        traces = await asyncio.to_thread(self.reader.read, episode_ids)  # other batches go on meanwhile
        unscored = _unscored(traces)
        if unscored and len(unscored) == len(traces):
            raise NothingScored(_losses(traces), traces)
        if unscored:
            say(_losses(traces))
        if cut_short := [trace.episode for trace in traces if trace.episode.status in ("crashed", "timeout")]:
            example = f"Episode {cut_short[0].episode_id}: {cut_short[0].detail or cut_short[0].status}"
            say(f"{len(cut_short)} of {len(traces)} episodes crashed or timed out, and are scored as left. {example}")
        return traces


def require_mostly_scored(traces: Sequence[Trace]) -> None:
    """Raise unless at least half of the episodes have a score, in all and in each task set."""
    verdict = "That leaves too few for a result."
    if 2 * len(_unscored(traces)) > len(traces):
        raise TooFewScored(f"{_losses(traces).rstrip('.')}. {verdict}", traces)
    for name, own in by_set(traces).items():
        lost = len(_unscored(own))
        if lost >= _FEWEST_LOST and 2 * lost > len(own):
            raise TooFewScored(f"{_losses(own, f'episodes of the set {name}').rstrip('.')}. {verdict}", traces)


def _unscored(traces: Sequence[Trace]) -> list[Trace]:
    return [trace for trace in traces if reward(trace) is None]


def _losses(traces: Sequence[Trace], what: str = "episodes") -> str:
    unscored = _unscored(traces)
    example = f"Episode {unscored[0].episode.episode_id}: {why_unscored(unscored[0])}"
    return f"{len(unscored)} of {len(traces)} {what} are unscored. {example}"


def common_crash(traces: Sequence[Trace]) -> str | None:
    """The crash that ended every one of these episodes, if they also have one reward."""
    endings = {(trace.episode.status, (trace.episode.detail or "")[-80:], reward(trace)) for trace in traces}
    first = traces[0].episode
    return first.detail if len(endings) == 1 and first.status == "crashed" else None


def why_unscored(trace: Trace) -> str | None:
    return next((score.evidence for score in trace.scores if score.value is None), trace.episode.detail)


@asynccontextmanager
async def collector(run: Run, engine: EngineSettings) -> AsyncIterator[Collector]:
    """Starts vLLM if it is wanted and has no URL, then the gateway, then any workers."""
    config, traces, host = with_secrets(run.config), run.folder / "traces", "127.0.0.1"
    async with AsyncExitStack() as stack:
        if config.cluster.address:
            require_extra("ray", "ray")
            from rolltap.harness.cluster.workers import RayWorkers, connected

            in_cluster = await stack.enter_async_context(connected(config.cluster.address))
            host = config.cluster.gateway_host or in_cluster
        if target := config.cluster.traces:
            if config.sandbox.kind != "unconfined":
                require_hidden(_private(run), run.agent)
            say(f"traces are copied to {await stack.enter_async_context(mirroring(traces, target, run.folder.name))}")
        if engine.kind == "vllm" and not engine.url:
            adapters = Adapters(config.train.lora_rank, config.head_rank, config.train.staleness)
            server = vllm_server(config.vllm, config.model, adapters, run.folder / "vllm.log", say)
            engine = EngineSettings(kind="vllm", url=(await stack.enter_async_context(server),))
        key = secrets.token_urlsafe(24)
        served = {
            "model": config.model,
            "engine": engine,
            "traces": traces,
            "host": host,
            "port": 0,
            "admin_key": key,
            "routes": config.routes,
            "upstream": config.upstream,
            "secrets": config.agent.secrets,
            "honesty": HONESTY,
            "memory": config.memory.served(run.folder) if config.memory else None,
        }
        settings = validated(GatewaySettings, served, "")
        if settings.memory and not settings.memory.file.exists():
            say(f"memory: {settings.memory.file} is new, so it starts empty")
        with exported_secrets(config) as variables:
            settings = settings.model_copy(update={"secrets": (*settings.secrets, *variables)})
            url = await stack.enter_async_context(gateway_process(settings, run.folder / "gateway.log"))
        client = GatewayClient(await stack.enter_async_context(http_session()), url, key)
        say(f"engine: {engine.kind}, with {config.model.name}")
        workers, keep_kb = None, config.rollout.keep_kb
        if config.cluster.address:
            parts = config.tasks, config.agent, config.sandbox, config.cluster
            outfit = WorkerSpec(url, key, *parts, config.rollout.concurrency, keep_kb, _private(run))
            workers = RayWorkers(config.cluster, outfit, run.agent, chain(*run.tasks.values()))
            await stack.enter_async_context(workers.running())
        rollouts = Rollouts(
            gateway=client,
            agent=run.agent,
            sandbox=run.sandbox,
            concurrency=config.concurrency,
            keep_kb=keep_kb,
            pools=config.cluster,
            cluster=workers,
            unfinished=run.folder / UNFINISHED if config.agent.state_files else None,
            weights=_stamp(config.model.adapter),
            hooks=run.hooks,
        )
        yield Collector(config, rollouts, TraceReader(traces))


def _stamp(adapter: Path | None) -> list[tuple[str, int]]:
    """It changes with the adapter, even one that is trained again in the same place."""
    return [(str(file.resolve()), file.stat().st_mtime_ns) for file in sorted(adapter.glob("*"))] if adapter else []


def _private(run: Run) -> list[Path]:
    """What no agent may read, on any machine."""
    copy = Path(run.config.cluster.traces or "")
    paths = private_paths(run.config, run.folder)
    return [*paths, copy] if copy.is_absolute() else paths  # otherwise it is a bucket's address
