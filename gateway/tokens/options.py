"""Turn a request's template options into those that one chat template reads."""

import json
import re
from collections.abc import Callable
from typing import Any

from rolltap.gateway.tokens.formats.family import Reasoning

EFFORTS = ("minimal", "low", "medium", "high", "xhigh", "max")

_SET_BY_THE_GATEWAY = ("messages", "tools", "add_generation_prompt")
_EFFORT_NAMES = ("reasoning_effort", "thinking_effort", "reasoning_strength")


class Options:
    """`accepts` says whether the template renders with some options."""

    def __init__(self, source: str, reasoning: Reasoning, accepts: Callable[[dict[str, Any]], bool]) -> None:
        self._source = source
        self._reasoning = reasoning
        self._effort_name = next((name for name in _EFFORT_NAMES if name in source), None)
        named = re.findall(r"""["'](\w+)["']""", source)
        self._efforts = [
            effort
            for effort in reasoning.efforts or ("none", *EFFORTS)
            if self._effort_name and (reasoning.efforts or effort in named) and accepts({self._effort_name: effort})
        ]

    def read(self, options: str) -> tuple[dict[str, Any], list[str]]:
        """Return the template's variables, and the names of the options that had no effect."""
        if options == "{}":
            return {}, []
        variables: dict[str, Any] = {}
        unread = []
        given = json.loads(options)
        for key, value in given.items():
            meant = self._meant(key, value)
            known = {name: own for name, own in meant.items() if name in self._source}
            if key in _SET_BY_THE_GATEWAY or not known:
                unread.append(key)
            elif key == "reasoning_effort":  # an option that says outright whether to think goes first
                variables = known | variables
            else:
                variables |= known
        return variables, unread

    def _meant(self, key: str, value: Any) -> dict[str, Any]:
        if key == "enable_thinking":
            no_effort = self._effort("none") if value is False and "none" in self._efforts else {}
            return no_effort | self._thinking(value)
        if key == "reasoning_effort" and value in ("none", *EFFORTS):
            return self._effort(value) | self._thinking(value != "none")
        return {key: value}

    def _thinking(self, wanted: Any) -> dict[str, Any]:
        return {"enable_thinking": wanted} | (self._reasoning.on if wanted else self._reasoning.off)

    def _effort(self, wanted: str) -> dict[str, Any]:
        """Choose the nearest effort that the model knows, and of two the higher."""
        if not self._effort_name:
            return {}
        levels = [effort for effort in self._efforts if effort in EFFORTS]
        if wanted in self._efforts or not levels:
            return {self._effort_name: wanted}
        place = EFFORTS.index(wanted) if wanted in EFFORTS else 0
        return {self._effort_name: min(reversed(levels), key=lambda effort: abs(EFFORTS.index(effort) - place))}
