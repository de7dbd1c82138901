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
from rolltap.gateway.tokens.model_files import read_model_files
from rolltap.harness.agents.base import Agent
from rolltap.harness.agents.choose import choose_agent
from rolltap.harness.agents.function import EpisodeFunction, FunctionAgent
from rolltap.harness.hooks import Hooks
from rolltap.harness.rollout import require_hidden
from rolltap.harness.tasks.base import Split, Task
from rolltap.harness.tasks.identity import ReservedTasks
from rolltap.harness.tasks.load import Splits, load_tasks, runnable
from rolltap.orchestrator.background import in_background
from rolltap.orchestrator.config import Config
from rolltap.orchestrator.folder import taken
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
    """Finds all that is wrong with the config before any model loads or any folder changes.

    `others` are variants of it that the run will play too.
    """
    config = with_secrets(config)
    folder = config.runs / f"{config.name}{suffix}"
    given = given or Given()
    if config.cluster.address and any(value is not None for value in vars(given).values()):
        raise RolltapError("cluster.address: Ray's workers load tasks, agent and hooks by the config, not from Python")
    source = config.tasks.origin if given.rows is None else "tasks"
    tasks = load_tasks(config.tasks, given.rows, for_function=bool(config.agent.function))
    reserved = ReservedTasks(tasks)
    if trains and config.stored:
        tasks = {split: own if split != "train" and config.stored.measure else [] for split, own in tasks.items()}
    if empty := next((split for split in needs if not tasks[split]), None):
        raise RolltapError(f"{source}: no task falls in the {empty} split. Add tasks, or give some a split.")
    tasks = _with_tiers(tasks, config.train.tiers)
    needed = [task for split in needs for task in tasks[split]]
    agent, *_ = (checked_agent(own, folder, needed, trains, given.rollout) for own in (config, *others))
    hooks = Hooks.of(config.agent, given.setup, given.teardown)
    with in_background() as background:  # in a notebook, this thread already runs a loop
        sandbox = background.wait(choose_sandbox(config.sandbox, say))
    tasks = runnable(tasks, sandbox, say)
    if empty := next((split for split in needs if not tasks[split]), None):
        raise RolltapError(f"{source}: no task of the {empty} split can run on this machine")

    with taken(folder, config, resume):
        yield Run(config, folder, tasks, agent, sandbox, reserved, hooks)
    remove_abandoned()  # the workspaces of killed episodes that this run did not resume


def checked_agent(
    config: Config, folder: Path, tasks: Sequence[Task], trains: bool = False, rollout: EpisodeFunction | None = None
) -> Agent:
    """Once it is known that it and its model can play these tasks, and that it cannot read what it must not."""
    config = with_secrets(config)
    if not (hosted := is_hosted(config.engine.kind) and not trains):
        engine_opener(config.engine.kind)
    for task in tasks if config.agent.answer_only else ():
        task.require_answer_read("agent.answer_only")
    private = private_paths(config, folder)
    agent = choose_agent(config.agent, private) if rollout is None else FunctionAgent(rollout, config.agent, "rollout")
    if config.sandbox.kind != "unconfined" and not config.agent.function:
        require_hidden(private, agent)
    inputs = {
        "model.adapter": config.model.adapter,
        "stored.traces": config.stored.traces if config.stored else None,
        "sft.traces": config.sft.traces if config.sft else None,
        "memory.file": config.memory.file if config.memory else None,
    }
    for key, path in inputs.items():
        if path and path.resolve().is_relative_to(folder.resolve()):
            raise RolltapError(f"{key} lies in {folder}, which this run would replace. Give it another name=.")
    if config.model.device.startswith("cuda") and not (shutil.which("nvidia-smi") or Path("/dev/nvidiactl").exists()):
        raise RolltapError(f"model.device: {config.model.device} needs an NVIDIA GPU, and this machine shows none")
    if not hosted:
        read_model_files(config.model.name)
    return agent


def private_paths(config: Config, folder: Path) -> list[Path]:
    """What no sandboxed agent may read: this run and those beside it, the tasks, the rewards and stored episodes."""
    runs = [marker.parent for marker in folder.parent.glob("*/config.toml") if (marker.parent / "traces").is_dir()]
    optional = [
        config.memory.file if config.memory else None,
        config.stored.traces if config.stored else None,
        config.sft.traces if config.sft else None,
    ]
    return [path.absolute() for path in (folder, *runs, *config.tasks.private_paths, *filter(None, optional))]


def suffix_for(config: Config, command: str) -> str:
    return "" if config.name == command else f"-{command}"


def _with_tiers(splits: Splits, tiers: Sequence[Tier]) -> Splits:
    """Validation and held-out tasks keep every tier, so that they tell the truth about a weaker reward."""

    def narrowed(task: Task) -> Task:
        if not task.verifiers:  # the user's function gives its reward
            return task
        if not (
            verifiers := tuple(verifier for verifier in task.verifiers if verifier.tier in tiers and not verifier.audit)
        ):
            raise RolltapError(f"train.tiers: task {task.task_id!r} has no verifier in {', '.join(tiers)}")
        return replace(task, verifiers=(*verifiers, *(verifier for verifier in task.verifiers if verifier.audit)))

    return {split: [*map(narrowed, tasks)] if split == "train" else tasks for split, tasks in splits.items()}
