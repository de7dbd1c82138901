"""Follow the traffic in the trace folder, and keep account of what becomes of each episode.

Nothing here is stored. At each start it is worked out again from the traces, and from what the committed steps took.
"""

import hashlib
import json
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

import msgspec
from msgspec.structs import replace

from rolltap.gateway.episodes.history import message_count
from rolltap.traces.phases import Phase
from rolltap.traces.rewards import deciding_tier, is_scored_whole, of_episode, reward
from rolltap.traces.samples import task_calls
from rolltap.traces.store.index import Place
from rolltap.traces.store.reader import TraceReader
from rolltap.traces.types import Trace, now
from rolltap.trainer.data.sft import Unusable

SETTLE = timedelta(seconds=1)  # with no new row, so that scores which are sent together are read together
READ_AT_ONCE = 64  # episodes

# What becomes of an episode. Each finishes the phrase "episodes that ...", as the messages of `Unusable` do.
UNDER_WAY = "are under way"
UNSCORED = "have no score"
WAITING = "wait for a step"
TRAINED = "were trained on"
TRAINED_IN_PART = "were trained on, but not their later turns"
TOO_OLD = "are too old"
SURPLUS = "exceed their task's share of a step"
_UNDECIDED = (UNDER_WAY, UNSCORED, WAITING)

_NEVER = datetime.min.replace(tzinfo=UTC)


@dataclass(slots=True, eq=False)
class Arrival:
    """What is kept in memory of one episode."""

    episode_id: str
    called_at: datetime = _NEVER  # the time of its latest call
    assessed_at: datetime = _NEVER  # and of its latest other row, such as a score or its end
    read_at: datetime = _NEVER  # the `assessed_at` of when it was last read
    fate: str | None = None  # None for an episode of the learner's own, such as a validation's
    # These are known once it is over.
    task: str = ""
    version: int = 0
    started_at: datetime = _NEVER
    reward: float | None = None
    trained_turns: int | None = None  # if a step has taken it since this start


class Traffic:
    def __init__(
        self,
        reader: TraceReader,
        trained: Collection[str],
        idle: timedelta,
        admit: Callable[[Trace], None],
        needs_scores: bool,
    ) -> None:
        """`admit` raises `Unusable` for an episode that cannot be trained on. With a teacher, none `needs_scores`."""
        self._reader = reader
        self._idle = idle
        self._admit = admit
        self._needs_scores = needs_scores
        self._seen: set[Place] = set()
        self._arrivals = {episode_id: Arrival(episode_id, fate=TRAINED) for episode_id in trained}
        self._unread: set[Arrival] = set()
        self.counts = Counter({TRAINED: len(self._arrivals)})
        self.waiting: set[Arrival] = set()
        self.by_version: defaultdict[int, set[Arrival]] = defaultdict(set)  # those that are over
        self.changed_versions: set[int] = set()  # for the caller to clear

    def poll(self) -> list[Arrival]:
        """Take in the news. Returns the episodes that are newly over, and have no score."""
        for row in self._reader.news(self._seen):
            arrival = self._arrivals.get(row.episode_id)
            if not arrival:
                arrival = self._arrivals[row.episode_id] = Arrival(row.episode_id)
                self.settle(arrival, UNDER_WAY)
            if row.is_call and row.recorded_at > arrival.called_at:
                arrival.called_at = row.recorded_at
                self._unread.add(arrival)
            elif not row.is_call and row.recorded_at > arrival.assessed_at:
                arrival.assessed_at = row.recorded_at
                self._unread.add(arrival)

        # A new call alone is no reason to read an episode, or a long one would be read again at each turn.
        unscored = []
        for arrival, trace in self.traces([arrival for arrival in self._unread if self._is_due(arrival)]):
            arrival.read_at = arrival.assessed_at
            if self._note(arrival, trace) and not trace.scores and arrival.fate in (UNSCORED, WAITING):
                unscored.append(arrival)
        return unscored

    def traces(self, arrivals: list[Arrival]) -> Iterator[tuple[Arrival, Trace]]:
        """Read episodes, a few at a time. Those that the user has deleted are left out."""
        for start in range(0, len(arrivals), READ_AT_ONCE):
            some = arrivals[start : start + READ_AT_ONCE]
            found = {trace.episode.episode_id: trace for trace in self._reader.read([a.episode_id for a in some])}
            for arrival in some:
                if arrival.episode_id in found:
                    yield arrival, found[arrival.episode_id]
                else:
                    self._unread.discard(arrival)
                    if arrival.fate in _UNDECIDED:
                        self.settle(arrival, "were deleted")

    def settle(self, arrival: Arrival, fate: str | None) -> None:
        if arrival.fate:
            self.counts[arrival.fate] -= 1
        if fate:
            self.counts[fate] += 1
        arrival.fate = fate
        if fate == WAITING:
            self.waiting.add(arrival)
        else:
            self.waiting.discard(arrival)

    def _quiet_for(self, arrival: Arrival) -> timedelta:
        return now() - max(arrival.called_at, arrival.assessed_at)

    def _is_due(self, arrival: Arrival) -> bool:
        has_other_news = arrival.assessed_at > arrival.read_at
        return self._quiet_for(arrival) >= (min(SETTLE, self._idle) if has_other_news else self._idle)

    def _note(self, arrival: Arrival, trace: Trace) -> bool:
        """Take note of an episode as it stands. Returns whether it is over."""
        if _is_the_learners(trace):
            self._unread.discard(arrival)
            self.settle(arrival, None)
            return False
        has_ended = trace.episode.status != "open" or bool(of_episode(trace.scores))
        if not has_ended and self._quiet_for(arrival) < self._idle:
            return False
        self._unread.discard(arrival)

        calls = task_calls(trace)
        if calls:
            arrival.task = _task_of(trace)
            arrival.version = calls[0].weight_version
            arrival.started_at = calls[0].started_at
            arrival.reward = None if _is_lost(trace) else reward(trace)
            self.by_version[arrival.version].add(arrival)
            self.changed_versions.add(arrival.version)
        if arrival.fate in _UNDECIDED:
            self.settle(arrival, self.fate_of(trace))
        elif arrival.fate == TRAINED:
            self.settle(arrival, trained_fate(arrival, trace))
        return True

    def fate_of(self, trace: Trace) -> str:
        """Say whether an episode that is over can wait for a step, or why not."""
        if _is_lost(trace):
            return "were lost to a fault"
        if not task_calls(trace):
            return UNDER_WAY if trace.episode.status == "open" else "have no whole reply"
        try:
            self._admit(trace)
        except Unusable as cause:
            return str(cause)
        return UNSCORED if self._needs_scores and reward(trace) is None else WAITING


def as_scored(trace: Trace) -> Trace:
    """Leave out the calls that began after the episode got its reward, which they cannot have earned."""
    if not is_scored_whole(trace.scores):
        return trace
    tier = deciding_tier(trace.scores)
    scored_at = max(score.recorded_at for score in of_episode(trace.scores) if score.tier == tier)
    return replace(trace, calls=tuple(call for call in trace.calls if call.started_at <= scored_at))


def trained_fate(arrival: Arrival, trace: Trace) -> str:
    """Say whether a step took all of an episode's turns. After a restart, only the time of its score can tell."""
    trained_turns = arrival.trained_turns or len(task_calls(as_scored(trace)))
    return TRAINED if trained_turns == len(task_calls(trace)) else TRAINED_IN_PART


def _is_lost(trace: Trace) -> bool:
    """Tell whether the engine or a route failed a call that no retry made good. The policy did not get its chance.

    Ending an episode marks it so, but a client need never end one.
    """
    unanswered = set()
    for call in trace.calls:
        request = call.route, message_count(call)
        if call.status == "delivered":
            unanswered.discard(request)
        elif call.status == "failed" and (call.purpose == "task" or call.route):
            unanswered.add(request)
    return trace.episode.status == "error" or bool(unanswered)


def _is_the_learners(trace: Trace) -> bool:
    """Tell the episodes of validation, of the probes and of the engine's trial, all of which have a step."""
    phase = Phase.of(trace.episode)
    return "step" in json.loads(trace.episode.metadata) and (phase.is_evaluation or phase == "trial")


def _task_of(trace: Trace) -> str:
    """Name an episode's task: by the id that it was opened with, or else by its first prompt.

    Later messages depend on what the policy did, so a baseline that depended on them would be biased.
    """
    episode = trace.episode
    first = task_calls(trace)[0]
    named = episode.task_id or episode.group_id
    content = named or (first.shared_messages, first.messages, first.tools)
    return hashlib.sha256(msgspec.msgpack.encode(content)).hexdigest()[:16]
