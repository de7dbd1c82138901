"""All that a built-in agent says to its model: the `[agent.prompts]` section of a config."""

import re

from pydantic import ValidationInfo, field_validator

from rolltap.core.settings import Settings

_NEEDS = {"task": "task", "observation": "output", "plan": "task", "split": "task", "part": "part", "merge": "reports"}


class Prompts(Settings):
    system: str | None = None  # None: the agent's own. Empty: no system message
    stock_examples: bool = True  # the shell agent's, or those that a task has for the answer-only one
    examples: tuple[tuple[str, str], ...] = ()  # further instructions, each with its reply
    task: str = "{task}"
    observation: str = "Output: {output}\nNext command?"

    plan: str = "{task}\nFirst, list the steps in a few words each."
    act: str = "Now do it. {task}"
    check: str = "Is the task done, and right? Reply yes or no."
    again: str = "Then put it right. {task}"

    split: str = "{task}\nSplit this into at most {count} parts that helpers can do at the same time, one on each line."
    part: str = "{task}\nOthers do the rest. Your part: {part}"
    merge: str = "Your helpers report:\n{reports}\nNow finish. {task}"

    @field_validator(*_NEEDS)
    @classmethod
    def _has_its_place(cls, text: str, info: ValidationInfo) -> str:
        place = "{" + _NEEDS[info.field_name or ""] + "}"
        if place not in text:
            raise ValueError(f"it must hold {place}")
        return text


def fill(template: str, **values: object) -> str:
    """In one pass, so that braces in a task's or a model's text stay text. So do any others in the template."""
    return re.sub(r"\{(\w+)\}", lambda place: str(values.get(place[1], place[0])), template)
