"""Decide whose fault an episode's outcome is: the policy's, which is scored, or the machine's, which is not.

The parts below report a failure that they can see. The gateway ends an episode as an error if an engine or a route
failed. A sandbox raises if it broke, or if the disk filled under a command. A verifier that raises gives no value.
This module weighs what only shows once the episode is over, for every kind of agent.
"""

import asyncio
from collections.abc import Sequence
from itertools import takewhile
from pathlib import Path

from msgspec.structs import replace

from rolltap.harness.agents.function import FunctionEnding
from rolltap.harness.agents.reply_errors import caused_by_reply
from rolltap.harness.gateway_client import Ended
from rolltap.sandbox.base import SandboxSettings
from rolltap.sandbox.disk import full_disk_message, is_full
from rolltap.sandbox.usage import Meter
from rolltap.traces.types import OVERFLOWED, Assessment

_SHORTEST_STALL = 0.5  # seconds
_STALL_FACTOR = 5  # times the slowest call that was answered


async def machine_fault(
    ended: Ended, seconds: float, folders: Sequence[Path], limits: SandboxSettings | None = None
) -> str | None:
    """Say what the engine or the disk did that leaves an episode unscored. None if the outcome is the policy's.

    The agent worked for `seconds`, and wrote to `folders`. `limits` are those that it had to keep to there.
    """
    if limits and any(map(is_full, folders)) and await _is_over_limit(folders, limits):
        return None  # the policy filled the disk itself
    for folder in folders:
        if is_full(folder):
            return full_disk_message(folder)
    return engine_stall(ended, seconds)


def engine_stall(ended: Ended, seconds: float) -> str | None:
    """Say how the engine kept the agent waiting until its episode ended. None if it did not.

    Time often runs out during a call. That is the policy's doing, unless the engine had gone silent for far longer
    than its replies take. An agent that gave up waiting by itself needs less evidence.
    """
    unanswered_at_end = takewhile(lambda wait: wait.silence is not None, reversed(ended.waits))
    silence = sum(wait.silence or 0 for wait in unanswered_at_end)  # of the last call and its retries
    answered = [wait for wait in ended.waits if wait.silence is None]
    slowest_reply = max((wait.seconds for wait in answered), default=0)

    patience = slowest_reply
    if ended.status == "timeout":
        patience = min(_STALL_FACTOR * slowest_reply, seconds / 2)
        longest_silence = max((wait.silence or 0 for wait in ended.waits), default=0)
        if longest_silence > seconds / 2:  # the engine came back, but too late
            silence = max(silence, longest_silence)
    if silence <= max(patience, _SHORTEST_STALL):
        return None
    return f"the engine sent nothing for {silence:.1f} s, and never finished its reply. Is it frozen or overloaded?"


def why_not_the_policys(ending: FunctionEnding, ended: Ended) -> str | None:
    """Say why the user's function left its episode unscored. None if it ended well, or by the policy's doing."""
    if ending.status == "timeout" and ended.policy_seconds < ending.seconds / 2:
        return (
            f"{ending.detail}, and waited for the policy for only {ended.policy_seconds:.0f} s of that. "
            "If it is async and calls blocking code, make it a plain def."
        )
    overflowed = OVERFLOWED in (ended.detail or "")
    if ending.error and not caused_by_reply(ending.error, ended.turns, overflowed):
        return f"{ending.detail}. If a reply can cause this, catch it and return a reward."
    return None


async def charged_for_excess(assessment: Assessment, workspace: Path, limits: SandboxSettings) -> Assessment:
    """Turn broken verifiers into zeros if the workspace is over its disk limit, since the policy then broke them."""
    all_scored = all(score.value is not None for score in assessment.scores)
    if all_scored or not await _is_over_limit([workspace], limits):
        return assessment
    scores = []
    for score in assessment.scores:
        if score.value is None:
            score = replace(score, value=0.0, evidence=f"over the limit on disk: {score.evidence}")
        scores.append(score)
    return replace(assessment, scores=tuple(scores))


async def _is_over_limit(folders: Sequence[Path], limits: SandboxSettings) -> bool:
    return await asyncio.to_thread(Meter(folders, limits, mapped_mb=0).overfull)
