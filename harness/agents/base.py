"""The agent protocol: an agent's settings, what it is given, and how it ends."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, Protocol, Self

from pydantic import Field, ValidationInfo, field_validator, model_validator

from rolltap.core.plugins import Reference
from rolltap.core.settings import ExistingPath, Settings, beside_config
from rolltap.harness.agents.presets import HomeFiles, PresetName, SideCall, VariableName, Variables, presets
from rolltap.harness.agents.prompts import Prompts
from rolltap.harness.agents.wiring import DEFAULT_ENV, require_text_stays_text
from rolltap.harness.gateway_client import Endpoint
from rolltap.sandbox.base import Sandbox
from rolltap.traces.types import EpisodeStatus, SideRule

Replies = Literal["commands", "answers", "unknown"]
"""How an agent uses the text of the model's replies."""

_INTERPRETER = re.compile(r"python[\d.]*|node|deno|bun|tsx|ruby|perl|php|uv|(ba|da|z)?sh")


class Anchored(str):
    """The absolute path of a file that `agent.command` named by a relative one."""

    written: str  # the relative path
    folder: Path  # that it is relative to
    is_script: bool  # the file that an interpreter runs, or the program itself


class AgentSettings(Settings):
    """The `[agent]` section of a config.

    `preset` or `command` names an outside agent, and `function` the user's own. Otherwise the agent is built in.
    """

    seconds: float = Field(default=600, gt=0)
    function: Reference | None = None
    setup: Reference | None = None  # runs on the host before each episode
    teardown: Reference | None = None  # and this after it is scored, however it ended
    secrets: tuple[VariableName, ...] = ()  # passed on from rolltap's environment

    preset: PresetName | None = None
    command: tuple[str, ...] = ()
    env: Variables = Field(default_factory=dict)
    files: HomeFiles = Field(default_factory=dict)
    side_calls: tuple[SideCall, ...] = ()
    readable: tuple[ExistingPath, ...] = ()
    project: ExistingPath | None = Field(default=None, validate_default=True)  # a Python agent's folder
    preload: bool = True  # whether a Python agent's libraries are imported once, for all episodes

    bash_tool: bool = False  # if no other agent is named, one that calls a tool replaces the shell agent
    answer_only: bool = False
    max_turns: int = Field(default=8, ge=1)
    command_seconds: float = Field(default=10, gt=0)
    one_line: bool = False
    prompts: Prompts = Prompts()

    plan: bool = False
    checks: int = Field(default=1, ge=0, le=16)  # how often the plan layer checks the work
    state_files: bool = False
    sub_agents: int = Field(default=0, ge=0, le=64)

    @property
    def without_layers(self) -> Self:
        return self.model_copy(update={"plan": False, "state_files": False, "sub_agents": 0})

    @property
    def uses_bash_tool(self) -> bool:
        return self.bash_tool and not (self.command or self.function or self.answer_only)

    @property
    def is_program(self) -> bool:
        """Whether it runs as a process of its own, with its own prompts and no layers."""
        return bool(self.command) or self.uses_bash_tool

    @model_validator(mode="after")
    def _bash_tool_has_no_options(self) -> Self:
        if not self.uses_bash_tool:
            return self
        shell_only = ("max_turns", "command_seconds", "one_line", "plan", "state_files", "sub_agents")
        changed = [key for key in shell_only if getattr(self, key) != type(self).model_fields[key].default]
        if self.prompts != Prompts(task=self.prompts.task):
            changed.append("prompts")
        if changed:
            raise ValueError(f"{', '.join(changed)}: the agent with bash_tool does not take this. Set bash_tool=false")
        return self

    @model_validator(mode="after")
    def _layers_are_for_built_in_agents(self) -> Self:
        if self.command and self.function:
            raise ValueError("an agent is a function or a command, not both")
        if self.function and (self.prompts != Prompts() or self.answer_only or self.env or self.files):
            raise ValueError("a function is given the task's row, so prompts, answer_only, env and files do not apply")
        if (self.command or self.function) and self != self.without_layers:
            raise ValueError(
                "plan, state_files and sub_agents are layers of the built-in agents, not of an outside one"
            )
        if self.command and self.prompts != Prompts(task=self.prompts.task):
            raise ValueError("of the prompts, an outside agent takes only prompts.task")
        return self

    @model_validator(mode="after")
    def _text_and_secrets_arrive_unchanged(self) -> Self:
        require_text_stays_text(self.command, self.files)
        if not self.command:
            return self
        for name in self.secrets:
            if name in DEFAULT_ENV:
                raise ValueError(f"secrets: rolltap sets {name} for the episode. Export the secret under another name")
            if name in self.env:
                raise ValueError(f"secrets: {name} is in env too. Take it out of env, whose values are stored")
        return self

    @model_validator(mode="before")
    @classmethod
    def _over_preset(cls, own: Any) -> Any:
        """Lay the user's keys over the preset's: entry by entry in `env` and `files`, and whole elsewhere."""
        if not isinstance(own, dict):
            return own
        preset = presets().get(str(own.get("preset")))
        if not preset:
            return own
        defaults = preset.model_dump(exclude={"install"})
        merged = defaults | own
        for key in ("env", "files"):
            if isinstance(own.get(key), dict):
                merged[key] = defaults[key] | own[key]
        return merged

    @field_validator("command")
    @classmethod
    def _anchored(cls, command: tuple[str, ...], info: ValidationInfo) -> tuple[str, ...]:
        """Make each argument that names a file absolute, since the agent starts in its workspace."""
        preset = presets().get(info.data.get("preset") or "")
        preset_words = preset.command if preset else ()  # such as `run`, which stays a word whatever files lie here
        return tuple(
            part if part in preset_words else _anchor(command, index, info) for index, part in enumerate(command)
        )

    @field_validator("project")
    @classmethod
    def _beside_package(cls, project: Path | None, info: ValidationInfo) -> Path | None:
        """For `python -m package`, default to the config's folder if the package lies there."""
        command = info.data.get("command", ())
        if project or "-m" not in command[1:-1] or not Path(command[0]).name.startswith("python"):
            return project
        top = command[command.index("-m") + 1].partition(".")[0]
        if not top.isidentifier():
            return None
        for name in (top, f"{top}.py", f"src/{top}"):
            path = beside_config(name, info)
            if path.exists():
                return path.parents[name.count("/")]
        return None


def _anchor(command: tuple[str, ...], index: int, info: ValidationInfo) -> str:
    """Return one argument of a command: as `Anchored` if it is a file's relative path, and otherwise unchanged."""
    part = command[index]
    is_program = index == 0
    is_on_search_path = is_program and "/" not in part
    try:
        path = beside_config(part, info)
        if is_on_search_path or Path(part).is_absolute() or not path.is_file():
            return part
    except (OSError, ValueError, RuntimeError):
        return part  # no path at all

    is_first_operand = all(earlier.startswith("-") or earlier == "run" for earlier in command[1:index])
    has_interpreter = bool(_INTERPRETER.fullmatch(Path(command[0]).name))
    anchored = Anchored(path)
    anchored.written = part
    anchored.folder = path.parent if part.startswith("~") else path.parents[len(Path(part).parts) - 1]
    anchored.is_script = is_program or (is_first_operand and has_interpreter)
    return anchored


@dataclass(frozen=True)
class Assignment:
    """All that an agent gets. The task's verifiers are not in it."""

    instruction: str
    max_turns: int | None
    seconds: float  # the task's own limit
    workspace: Path
    endpoint: Endpoint
    sandbox: Sandbox
    examples: Sequence[tuple[str, str]] = ()
    resumed: bool = False  # the workspace is as a killed process left it
    finishing: Callable[[], None] = lambda: None  # to be called once it can no longer be resumed
    task_id: str = ""
    row: Mapping[str, Any] = field(default_factory=dict)  # for the user's own function alone: it may hold the answer


@dataclass(frozen=True)
class Ending:
    """How an agent's run ended."""

    answer: str
    status: EpisodeStatus = "done"
    detail: str | None = None
    spoken: frozenset[str] = frozenset()  # calls whose replies were only talk, such as a plan


class Agent(Protocol):
    @property
    def readable(self) -> Sequence[Path]:
        """The host's paths that it needs to read in the sandbox."""

    @property
    def side_calls(self) -> Sequence[SideRule]:
        """Rules for the calls that are not its work on the task, such as one for a title."""

    @property
    def replies(self) -> Replies: ...

    async def run(self, assignment: Assignment) -> Ending:
        """Work on the task, within its time limit and the agent's. Raise only for a fault that is not the policy's."""
