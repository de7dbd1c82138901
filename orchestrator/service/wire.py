"""What the rollout service and its clients send each other, as JSON."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from rolltap.traces.types import Constraint, EpisodeStatus

MAX_GROUP = 1024
MAX_WAIT_SECONDS = 60

JobStatus = Literal["running", "done", "cancelled", "failed"]
_Whole = Annotated[int, Meta(ge=0, le=2**63 - 1)]


class JobRequest(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """None means the config's setting."""

    task: str | int | dict[str, Any]  # the id of one of the config's tasks, or a row
    group_size: Annotated[int, Meta(ge=1, le=MAX_GROUP)] | None = None
    temperature: Annotated[float, Meta(ge=0, le=2)] | None = None
    top_p: Annotated[float, Meta(gt=0, le=1)] | None = None
    max_tokens: Annotated[int, Meta(ge=1, le=2**31)] | None = None
    seed: _Whole | None = None
    callback: Annotated[str, Meta(max_length=2048)] | None = None


class Weights(Struct, frozen=True, forbid_unknown_fields=True):
    adapter: str
    version: _Whole


class Job(Struct, frozen=True, kw_only=True):
    """One group of episodes."""

    job_id: str
    task_id: str
    group_size: int
    status: JobStatus = "running"
    finished: int = 0
    error: str | None = None
    callback_error: str | None = None


class JobSample(Struct, frozen=True):
    """A chain flattened for training. The first three are equally long."""

    input_ids: tuple[int, ...]
    loss_mask: tuple[int, ...]
    logprobs: tuple[float, ...]
    weight_versions: tuple[int, ...]  # one for each of the chain's calls, in order
    constraints: tuple[Constraint, ...] = ()


class JobEpisode(Struct, frozen=True):
    episode_id: str
    status: EpisodeStatus
    reward: float | None  # None: it is unscored, and belongs in no baseline
    detail: str | None
    samples: tuple[JobSample, ...]
