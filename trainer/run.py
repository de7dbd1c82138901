"""A run: its folder, and the sandbox, engine and gateway that its episodes need. No torch is imported here."""

import asyncio
import fcntl
import secrets
import shutil
import sys
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path
from typing import Any

import tomli_w

from rolltap.gateway.engines.registry import engine_opener, is_hosted
from rolltap.gateway.process import gateway_process
from rolltap.gateway.settings import EngineSettings, GatewaySettings
from rolltap.gateway.tokens.model_files import read_model_files
from rolltap.harness.agents.answer import AnswerAgent
from rolltap.harness.agents.base import Agent
from rolltap.harness.agents.command import CommandAgent
from rolltap.harness.agents.shell import ShellAgent
from rolltap.harness.client import GatewayClient, http_session
from rolltap.harness.rollout import Rollouts, require_hidden
from rolltap.harness.tasks.base import Split, Task
from rolltap.harness.tasks.load import Splits, load_tasks, runnable
from rolltap.harness.tasks.settings import FAMILIES
from rolltap.sandbox.base import Sandbox
from rolltap.sandbox.choose import choose_sandbox
from rolltap.traces.display import say
from rolltap.traces.errors import RolltapError
from rolltap.traces.reader import TraceReader
from rolltap.traces.rewards import reward
from rolltap.traces.types import Sampling, Tier, Trace
from rolltap.trainer.config import Config
from rolltap.trainer.progress import counting
from rolltap.trainer.vllm_server import vllm_server
from rolltap.verifiers.honesty import HONESTY

RUN_FORMAT = 1
_CONFIG_HEADER = "# rolltap run, format "


class NothingScored(RolltapError):
    """Every episode of a batch was lost to a fault."""


@dataclass(frozen=True)
class Run:
    config: Config
    folder: Path
    tasks: Splits
    agent: Agent
    sandbox: Sandbox


@contextmanager
def open_run(config: Config, suffix: str, needs: Sequence[Split], trains: bool = False) -> Iterator[Run]:
    """Finds all that is wrong with the config before any model loads or any folder changes."""
    folder = config.runs / f"{config.name}{suffix}"
    tasks = load_tasks(config.tasks)
    if empty := next((split for split in needs if not tasks[split]), None):
        raise RolltapError(
            f"{config.tasks.source}: no task falls in the {empty} split. Add tasks, or give some a split."
        )
    tasks = _with_tiers(tasks, config.train.tiers)
    if not (hosted := is_hosted(config.engine.kind) and not trains):
        engine_opener(config.engine.kind)
    for task in (task for split in needs for task in tasks[split] if config.agent.answer_only):
        task.require_answer_read("agent.answer_only")
    built_in = AnswerAgent if config.agent.answer_only else ShellAgent
    agent: Agent = (CommandAgent if config.agent.command else built_in)(config.agent)
    private = [folder, *([] if config.tasks.source in FAMILIES else [Path(config.tasks.source)])]
    private += filter(None, [config.tasks.repositories])  # their later commits hold the solutions
    if source := (config.tasks.reward or "").rpartition(":")[0]:
        private.append(Path(source if source.endswith(".py") else sys.modules[source].__file__ or source))
    if config.sandbox.kind != "unconfined":
        require_hidden(private, agent)
    if config.model.adapter and config.model.adapter.resolve().is_relative_to(folder.resolve()):
        raise RolltapError(f"model.adapter lies in {folder}, which this run would replace. Give it another name=.")
    if config.model.device.startswith("cuda") and not (shutil.which("nvidia-smi") or Path("/dev/nvidiactl").exists()):
        raise RolltapError(f"model.device: {config.model.device} needs an NVIDIA GPU, and this machine shows none")
    if not hosted:
        read_model_files(config.model.name)
    sandbox = asyncio.run(choose_sandbox(config.sandbox, say))
    tasks = runnable(tasks, sandbox, say)
    if empty := next((split for split in needs if not tasks[split]), None):
        raise RolltapError(f"{config.tasks.source}: no task of the {empty} split can run on this machine")

    _set_aside(folder)
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "config.toml").open("w", encoding="utf-8") as file:
        fcntl.flock(file, fcntl.LOCK_EX)  # held while the run lasts
        file.write(f"{_CONFIG_HEADER}{RUN_FORMAT}\n{tomli_w.dumps(config.model_dump(mode='json', exclude_none=True))}")
        file.flush()
        yield Run(config, folder, tasks, agent, sandbox)


def _with_tiers(splits: Splits, tiers: Sequence[Tier]) -> Splits:
    """Held-out tasks keep every tier, so that the report tells the truth about a weaker reward."""

    def narrowed(task: Task) -> Task:
        if not (
            verifiers := tuple(verifier for verifier in task.verifiers if verifier.tier in tiers and not verifier.audit)
        ):
            raise RolltapError(f"train.tiers: task {task.task_id!r} has no verifier in {', '.join(tiers)}")
        return replace(task, verifiers=(*verifiers, *(verifier for verifier in task.verifiers if verifier.audit)))

    return {split: tasks if split == "heldout" else [*map(narrowed, tasks)] for split, tasks in splits.items()}


def _set_aside(folder: Path) -> None:
    """An earlier run of this name is kept under a number. Anything else in the way is left alone."""
    if not folder.exists() or not any(folder.iterdir()):
        return
    marker = folder / "config.toml"
    if not marker.is_file() or not marker.read_bytes().startswith(_CONFIG_HEADER.encode()):
        raise RolltapError(f"{folder} exists, and is not a run's folder. Give this run another name=.")
    with marker.open() as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise RolltapError(f"another run is using {folder}. Give this one another name=.") from None
        aside = next(path for n in count(1) if not (path := folder.with_name(f"{folder.name}.{n}")).exists())
        folder.rename(aside)
    say(f"the earlier {folder} is now {aside}")


@dataclass(frozen=True)
class Collector:
    """Runs episodes through the gateway, and reads them back from the trace store."""

    config: Config
    rollouts: Rollouts
    reader: TraceReader

    async def sample(self, tasks: Sequence[Task], phase: str, step: int) -> list[Trace]:
        """A group for each task, from the distribution that the trainer scores: no top-p cut."""
        return await self._run(tasks, self.config.rollout.group_size, self.config.rollout.temperature, phase, step)

    async def evaluate(self, tasks: Sequence[Task], phase: str, step: int) -> list[Trace]:
        return await self._run(tasks, 1, self.config.rollout.eval_temperature, phase, step)

    async def play(self, tasks: Sequence[Task], phase: str) -> list[Trace]:
        return await self._run(tasks, 1, self.config.rollout.temperature, phase, 0)

    async def _run(self, tasks: Sequence[Task], size: int, temperature: float, phase: str, step: int) -> list[Trace]:
        seed = self.config.seed << 24 | step
        top_p = None if is_hosted(self.config.engine.kind) else 1.0  # some providers refuse it beside a temperature
        sampling = Sampling(temperature=temperature, top_p=top_p, max_tokens=self.config.rollout.max_tokens, seed=seed)
        metadata: dict[str, Any] = {"phase": phase, "step": step}
        with counting(f"{phase} episodes", len(tasks) * size) as advance:
            traces = self.reader.read(await self.rollouts.run(tasks, size, sampling, metadata, advance))
        if unscored := [trace for trace in traces if reward(trace) is None]:
            first = unscored[0]
            cause = next((score.evidence for score in first.scores if score.value is None), first.episode.detail)
            message = (
                f"{len(unscored)} of {len(traces)} episodes are unscored. Episode {first.episode.episode_id}: {cause}"
            )
            if len(unscored) == len(traces):
                raise NothingScored(message)
            say(message)
        if cut_short := [trace.episode for trace in traces if trace.episode.status in ("crashed", "timeout")]:
            example = f"Episode {cut_short[0].episode_id}: {cut_short[0].detail or cut_short[0].status}"
            say(f"{len(cut_short)} of {len(traces)} episodes crashed or timed out, and are scored as left. {example}")
        return traces


@asynccontextmanager
async def collector(run: Run, engine: EngineSettings) -> AsyncIterator[Collector]:
    """Starts vLLM if it is wanted and has no URL, then the gateway."""
    config = run.config
    async with AsyncExitStack() as stack:
        if engine.kind == "vllm" and not engine.url:
            server = vllm_server(
                config.vllm, config.model, config.train.lora_rank, config.head_rank, run.folder / "vllm.log", say
            )
            engine = EngineSettings(kind="vllm", url=(await stack.enter_async_context(server),))
        key, traces = secrets.token_urlsafe(24), run.folder / "traces"
        settings = GatewaySettings(
            model=config.model, engine=engine, traces=traces, port=0, admin_key=key, honesty=HONESTY
        )
        url = await stack.enter_async_context(gateway_process(settings, run.folder / "gateway.log"))
        client = GatewayClient(await stack.enter_async_context(http_session()), url, key)
        say(f"engine: {engine.kind}, with {config.model.name}")
        rollouts = Rollouts(client, run.agent, run.sandbox, config.concurrency, config.rollout.keep_kb)
        yield Collector(config, rollouts, TraceReader(traces))
