"""A user's own Python function as a verifier."""

import asyncio
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from rolltap.sandbox.base import Sandbox
from rolltap.traces.errors import RolltapError
from rolltap.traces.types import MAX_SCORE, Score, Tier
from rolltap.verifiers.base import Attempt


@dataclass(frozen=True)
class RewardFunction:
    """It runs in rolltap's process, not in the sandbox: it may read the attempt, but must not execute it."""

    function: Callable[[Attempt], Any]
    name: str = "reward"
    tier: Tier = "tests"

    async def verify(self, attempt: Attempt, sandbox: Sandbox) -> Score:
        value = await asyncio.to_thread(self.function, attempt)
        if inspect.isawaitable(value):
            value = await value
        if not hasattr(value, "__float__") or not abs(float(value)) <= MAX_SCORE:
            raise RolltapError(f"the reward function returned {value!r:.80}, not a number within ±{MAX_SCORE:g}")
        return Score(value=float(value), evidence=f"for the answer {attempt.answer[:500]!r}")
