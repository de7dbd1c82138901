"""The agent that the settings name."""

import os
from collections.abc import Sequence
from importlib.resources import files
from pathlib import Path

from rolltap.harness.agents.answer import AnswerAgent
from rolltap.harness.agents.base import Agent, AgentSettings
from rolltap.harness.agents.command import CommandAgent
from rolltap.harness.agents.function import FunctionAgent
from rolltap.harness.agents.secrets import read_secrets
from rolltap.harness.agents.shell import ShellAgent


def choose_agent(settings: AgentSettings, private: Sequence[Path] = ()) -> Agent:
    """Build the agent. `private` is what it must not read, and is left out of its project."""
    read_secrets(settings.secrets)  # so that a missing one is reported now, whatever the agent
    if settings.function:
        return FunctionAgent.load(settings)
    if settings.command:
        return CommandAgent(settings, private)
    if settings.uses_bash_tool:
        script = files("rolltap.configs") / "bash_agent.py"
        return CommandAgent(settings.model_copy(update={"command": ("python", str(script))}), private)
    return AnswerAgent(settings) if settings.answer_only else ShellAgent(settings)


def usual_concurrency(settings: AgentSettings) -> int:
    """An outside agent is a process for the length of its episode. The built-in one is only a coroutine."""
    if settings.function:
        return 64
    return 4 * (os.cpu_count() or 1) if settings.is_program else 256
