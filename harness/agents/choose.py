"""The agent that the settings name."""

import os

from rolltap.harness.agents.answer import AnswerAgent
from rolltap.harness.agents.base import Agent, AgentSettings
from rolltap.harness.agents.command import CommandAgent
from rolltap.harness.agents.shell import ShellAgent


def choose_agent(settings: AgentSettings) -> Agent:
    built_in = AnswerAgent if settings.answer_only else ShellAgent
    return CommandAgent(settings) if settings.command else built_in(settings)


def usual_concurrency(settings: AgentSettings) -> int:
    """An outside agent is a process for the length of its episode. The built-in one is only a coroutine."""
    return 4 * (os.cpu_count() or 1) if settings.command else 256
