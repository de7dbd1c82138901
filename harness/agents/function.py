"""The user's own Python function as the agent. It runs in rolltap's process, with no sandbox."""

import asyncio
import copy
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from msgspec.structs import replace

from rolltap.core.errors import RolltapError, describe
from rolltap.core.plugins import UserCodeError, call_user_code, load_plugin
from rolltap.harness.agents.base import AgentSettings, Assignment, Ending, Replies
from rolltap.harness.gateway_client import Endpoint
from rolltap.traces.types import Metric, Score
from rolltap.verifiers.reward_function import TurnRewards, score_of, turn_rewards_of

SCORE_NAME = "rollout"  # of the reward that the function returns


@dataclass(frozen=True)
class Episode:
    """What a rollout function or a hook is told about its episode."""

    episode_id: str
    task_id: str
    base_url: str
    """For OpenAI's clients."""
    root_url: str
    """For Anthropic's and Google's, which add the API's version themselves."""
    api_key: str = field(repr=False)
    workspace: Path
    """A fresh folder with the task's files, which its verifiers will see."""

    @classmethod
    def of(cls, endpoint: Endpoint, task_id: str, workspace: Path) -> Self:
        return cls(
            episode_id=endpoint.episode_id,
            task_id=task_id,
            base_url=endpoint.base_url,
            root_url=endpoint.root_url,
            api_key=endpoint.api_key,
            workspace=workspace,
        )


EpisodeFunction = Callable[[Any, Episode], Any]
"""Takes the task's row and the episode. It may be async."""


def checked(function: Any, key: str) -> EpisodeFunction:
    """Return the function, or raise if it cannot be called as `function(task, episode)`."""
    try:
        inspect.signature(function).bind({}, None)
    except TypeError as error:
        raise RolltapError(f"{key}: expected a function of (task, episode): {error}") from None
    found: EpisodeFunction = function
    return found


async def call_with_row(function: EpisodeFunction, row: Mapping[str, Any], episode: Episode, who: str) -> Any:
    """Call the function with a copy of the row, so that its changes reach no other episode."""
    own_row = {key: _copied(value) for key, value in row.items()}
    try:
        return await call_user_code(function, own_row, episode)
    except UserCodeError as failure:
        failure.show_once(who)
        raise


def _copied(value: Any) -> Any:
    try:
        return copy.deepcopy(value)
    except TypeError:  # a client, a connection or a lock, which is there to be shared
        return value


@dataclass(frozen=True)
class FunctionEnding(Ending):
    score: Score | None = None  # the reward that it returned
    answered: bool = False  # it returned an answer
    error: BaseException | None = None  # what it raised
    seconds: float = 0  # the limit that it ran into
    metrics: tuple[Metric, ...] | None = None  # that came with an answer and no reward
    turn_rewards: TurnRewards | None = None


class FunctionAgent:
    replies: Replies = "unknown"
    readable: tuple[Path, ...] = ()

    def __init__(self, function: Any, settings: AgentSettings, key: str = "agent.function") -> None:
        self.side_calls = [call.rule for call in settings.side_calls]
        self._function = checked(function, key)
        self._seconds = settings.seconds

    @classmethod
    def load(cls, settings: AgentSettings) -> Self:
        assert settings.function
        return cls(load_plugin(settings.function, "agent.function"), settings)

    async def run(self, assignment: Assignment) -> FunctionEnding:
        episode = Episode.of(assignment.endpoint, assignment.task_id, assignment.workspace)
        seconds = min(self._seconds, assignment.seconds)
        try:
            async with asyncio.timeout(seconds) as limit:
                returned = await call_with_row(self._function, assignment.row, episode, "the rollout function")
        except UserCodeError as failure:
            if not limit.expired():  # a framework may turn its cancellation into an error of its own
                detail = f"the rollout function raised {describe(failure.error)[:600]}"
                return FunctionEnding(answer="", status="crashed", detail=detail, error=failure.error)
        except TimeoutError:
            pass
        else:
            return _ending(returned)
        detail = f"the rollout function did not return within {seconds:g} s"
        return FunctionEnding(answer="", status="timeout", detail=detail, seconds=seconds)


def _ending(returned: Any) -> FunctionEnding:
    """Read what the function returned: an answer, a reward, a dict with either or both, or nothing."""
    if returned is None:
        return FunctionEnding(answer="")
    if isinstance(returned, str):
        return FunctionEnding(returned, answered=True)
    turn_rewards = turn_rewards_of(returned, "the rollout function")
    answer = None
    if isinstance(returned, Mapping) and returned.get("answer") is not None:
        returned = dict(returned)
        answer = str(returned.pop("answer"))
        if "reward" not in returned:
            metrics = score_of(returned | {"reward": 0}, "the rollout function").metrics
            return FunctionEnding(answer, answered=True, metrics=metrics, turn_rewards=turn_rewards)
    score = replace(score_of(returned, "the rollout function"), name=SCORE_NAME)
    return FunctionEnding(answer or "", score=score, answered=answer is not None, turn_rewards=turn_rewards)
