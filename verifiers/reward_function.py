"""A user's own Python function as a verifier."""

import asyncio
import inspect
import threading
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

from rolltap.traces.errors import RolltapError, describe
from rolltap.traces.types import MAX_SCORE, Score, Tier
from rolltap.verifiers.base import Attempt, Means, Verdict, Verifier


def _on_own_thread(function: Callable[[Attempt], Any], attempt: Attempt) -> Future[Any]:
    """A daemon, unlike a pool's thread, so that a function that hangs cannot keep the process alive."""
    future: Future[Any] = Future()
    future.set_running_or_notify_cancel()

    def work() -> None:
        try:
            future.set_result(function(attempt))
        except BaseException as error:  # also StopIteration and SystemExit, which asyncio cannot carry
            future.set_exception(RolltapError(f"the reward function raised {describe(error)}"))

    threading.Thread(target=work, daemon=True).start()
    return future


@dataclass(frozen=True)
class RewardFunction(Verifier):
    """It runs in rolltap's process, not in the sandbox: it may read the attempt, but must not execute it."""

    function: Callable[[Attempt], Any]
    seconds: float = 300
    name: str = "reward"
    tier: Tier = "tests"

    async def verify(self, attempt: Attempt, means: Means) -> Verdict:
        try:
            async with asyncio.timeout(self.seconds) as limit:
                value = await asyncio.wrap_future(_on_own_thread(self.function, attempt))
                if inspect.isawaitable(value):
                    value = await value
        except TimeoutError:
            if limit.expired():
                raise RolltapError(f"the reward function did not return within {self.seconds:g} s") from None
            raise
        if not hasattr(value, "__float__") or not abs(float(value)) <= MAX_SCORE:
            raise RolltapError(f"the reward function returned {value!r:.80}, not a number within ±{MAX_SCORE:g}")
        return Verdict(Score(value=float(value), evidence=f"for the answer {attempt.answer[:500]!r}"))
