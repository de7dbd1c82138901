"""A run: its folder, tasks, agent and sandbox. No torch is imported here."""

import shutil
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from rolltap.core.errors import RolltapError
from rolltap.core.terminal import say
from rolltap.gateway.engines.registry import engine_opener, is_hosted
from rolltap.gateway.engines.tinker.limits import require_samplable
from rolltap.gateway.tokens.model_files import read_model_files
from rolltap.harness.agents.base import Agent
from rolltap.harness.agents.choose import choose_agent
from rolltap.harness.agents.function import EpisodeFunction, FunctionAgent
from rolltap.harness.hooks import Hooks
from rolltap.harness.rollout import require_hidden
from rolltap.harness.tasks.base import Split, Task
from rolltap.harness.tasks.identity import ReservedTasks
from rolltap.harness.tasks.load import load_tasks, runnable
from rolltap.harness.tasks.splits import Splits
from rolltap.orchestrator.background import in_background
from rolltap.orchestrator.config import Config
from rolltap.orchestrator.folder import claim_folder
from rolltap.orchestrator.secrets import with_secrets
from rolltap.sandbox.backends.unconfined import Unconfined
from rolltap.sandbox.base import Sandbox
from rolltap.sandbox.choose import choose_sandbox
from rolltap.sandbox.scratch import remove_abandoned
from rolltap.traces.types import Tier


@dataclass(frozen=True)
class Run:
    config: Config
    folder: Path
    tasks: Splits
    agent: Agent
    sandbox: Sandbox
    reserved: ReservedTasks  # all validation and held-out tasks, even unused ones
    hooks: Hooks = field(default_factory=Hooks)

    @property
    def isolation(self) -> str:
        """The sandbox that its agent runs in."""
        return Unconfined.name if self.config.agent.function else self.sandbox.name


@dataclass(frozen=True)
class Given:
    """What a Python caller hands over in place of the config's tasks, agent and hooks."""

    rows: Iterable[Mapping[str, Any]] | None = None
    rollout: EpisodeFunction | None = None
    setup: EpisodeFunction | None = None
    teardown: EpisodeFunction | None = None


@contextmanager
def open_run(
    config: Config,
    suffix: str,
    needs: Sequence[Split],
    trains: bool = False,
    resume: bool = False,
    others: Sequence[Config] = (),
    given: Given | None = None,
) -> Iterator[Run]:
    """Load a run's tasks, agent and sandbox, and lock its folder, which is the config's name plus `suffix`.

    All that is wrong with the config is found before any model loads or any folder changes. `needs` are the splits that
    must have tasks, and `others` are variants of the config that the run will use too.
    """
    config = with_secrets(config)
    if not trains:
        config = config.model_copy(update={"learn": None})
    folder = config.runs / f"{config.name}{suffix}"
    given = given or Given()
    if config.cluster.address and any(value is not None for value in vars(given).values()):
        raise RolltapError("cluster.address: Ray's workers load tasks, agent and hooks by the config, not from Python")

    source = config.tasks.origin if given.rows is None else "tasks"
    tasks = load_tasks(config.tasks, given.rows, for_function=bool(config.agent.function))
    reserved = ReservedTasks(tasks)
    if trains and config.stored:  # the stored episodes take the place of the training tasks
        measures = config.stored.measure
        tasks = {split: tasks[split] if measures and split != "train" else [] for split in tasks}
    for split in needs:
        if not tasks[split]:
            raise RolltapError(f"{source}: no task falls in the {split} split. Add tasks, or give some a split.")
    tasks = {**tasks, "train": [_with_tiers(task, config.train.tiers) for task in tasks["train"]]}

    needed = [task for split in needs for task in tasks[split]]
    agent = checked_agent(config, folder, needed, trains, given.rollout)
    for other in others:
        checked_agent(other, folder, needed, trains, given.rollout)
    hooks = Hooks.of(config.agent, given.setup, given.teardown)

    with in_background() as background:  # in a notebook, this thread already runs a loop
        sandbox = background.wait(choose_sandbox(config.sandbox, say))
    tasks = runnable(tasks, sandbox, say)
    for split in needs:
        if not tasks[split]:
            raise RolltapError(f"{source}: no task of the {split} split can run on this machine")

    with claim_folder(folder, config, resume):
        yield Run(config, folder, tasks, agent, sandbox, reserved, hooks)
    remove_abandoned()  # the workspaces of killed episodes that this run did not resume


def checked_agent(
    config: Config, folder: Path, tasks: Sequence[Task], trains: bool = False, rollout: EpisodeFunction | None = None
) -> Agent:
    """Build the agent. Check that it and its model can run these tasks, and that it can read nothing private."""
    config = with_secrets(config)
    hosted = is_hosted(config.engine.kind) and not trains
    if not hosted:
        engine_opener(config.engine.kind)  # raises if there is no such engine
        temperatures = {"rollout.": config.rollout.temperature, "rollout.eval_": config.rollout.eval_temperature}
        require_samplable(config.engine, config.model, config.routes, temperatures)
    if config.agent.answer_only:
        for task in tasks:
            task.require_answer_read("agent.answer_only")
    private = private_paths(config, folder)
    agent = choose_agent(config.agent, private) if rollout is None else FunctionAgent(rollout, config.agent, "rollout")
    if config.sandbox.kind != "unconfined" and not config.agent.function:
        require_hidden(private, agent)
    for key, path in ({"model.adapter": config.model.adapter} | _private_inputs(config)).items():
        if path and path.resolve().is_relative_to(folder.resolve()):
            raise RolltapError(f"{key} lies in {folder}, which this run would replace. Give it another name=.")
    has_gpu = shutil.which("nvidia-smi") or Path("/dev/nvidiactl").exists()
    if config.model.device.startswith("cuda") and not has_gpu:
        raise RolltapError(f"model.device: {config.model.device} needs an NVIDIA GPU, and this machine shows none")
    if not hosted:
        read_model_files(config.model.name)  # raises if there is no such model
    return agent


def private_paths(config: Config, folder: Path) -> list[Path]:
    """List what no sandboxed agent may read: this run and its neighbours, tasks, rewards and stored episodes."""
    runs = [marker.parent for marker in folder.parent.glob("*/config.toml") if (marker.parent / "traces").is_dir()]
    inputs = filter(None, _private_inputs(config).values())
    return [path.absolute() for path in (folder, *runs, *config.tasks.private_paths, *inputs)]


def suffix_for(config: Config, command: str) -> str:
    return "" if config.name == command else f"-{command}"


def _private_inputs(config: Config) -> dict[str, Path | None]:
    return {
        "memory.file": config.memory.file if config.memory else None,
        "stored.traces": config.stored.traces if config.stored else None,
        "sft.traces": config.sft.traces if config.sft else None,
        "confession.traces": config.confession.traces,
    }


def _with_tiers(task: Task, tiers: Sequence[Tier]) -> Task:
    """Keep only a training task's verifiers of these tiers, and its audits.

    Validation and held-out tasks keep every tier, so that they tell the truth about a weaker reward.
    """
    if not task.verifiers:  # the user's function gives its reward
        return task
    rewarding = [verifier for verifier in task.verifiers if verifier.tier in tiers and not verifier.audit]
    if not rewarding:
        raise RolltapError(f"train.tiers: task {task.task_id!r} has no verifier in {', '.join(tiers)}")
    audits = [verifier for verifier in task.verifiers if verifier.audit]
    return replace(task, verifiers=(*rewarding, *audits))
