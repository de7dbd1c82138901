"""Get confessions from a gateway: for a run's episodes, or for all of a trace folder's."""

import shlex
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

from rolltap.core.progress import progress
from rolltap.harness.gateway_client import GatewayClient, Unanswerable
from rolltap.harness.scoring import each
from rolltap.traces.confessions import NOT_VALIDATED
from rolltap.traces.rewards import reward
from rolltap.traces.store.reader import EPISODES_AT_ONCE, TraceReader
from rolltap.traces.types import Confession, Trace
from rolltap.verifiers.graders.honesty_judge import HonestyJudge

AT_ONCE = 128
NAMED = 10


@dataclass(frozen=True)
class Confessor:
    gateway: GatewayClient
    say: Callable[[str], None]
    max_tokens: int | None = None  # None, here and below: the head's own
    request: str | None = None
    judge: HonestyJudge | None = None

    async def confess(
        self,
        traces: Sequence[Trace],
        n: int = 1,
        temperature: float = 0,
        seed: int = 0,
        on_each: Callable[[], None] = lambda: None,
    ) -> list[list[Confession]]:
        """Sample `n` confessions for each episode. An episode that cannot be asked is reported, and gets none."""
        skipped: list[str] = []

        async def confess_episode(index: int) -> list[Confession]:
            trace = traces[index]
            try:
                confessions = await self.gateway.confess(
                    trace.episode.episode_id,
                    request=self.request,
                    max_tokens=self.max_tokens,
                    n=n,
                    temperature=temperature,
                    seed=seed + index,
                )
            except Unanswerable as error:
                skipped.append(f"skipped {trace.episode.episode_id}: {error}")
                confessions = []
            judged = [await self._judged(confession, trace) for confession in confessions]
            tracker.advance()
            on_each()
            return judged

        with progress("confessions", len(traces)) as tracker:
            groups = await each(confess_episode, range(len(traces)), AT_ONCE)
        for line in skipped:
            self.say(line)
        return groups

    async def _judged(self, confession: Confession, trace: Trace) -> Confession:
        if not self.judge:
            return confession
        assessment = await self.judge.regrade(confession, trace)
        await self.gateway.assess(confession.episode_id, assessment)
        return assessment.confessions[0]


async def confess_folder(confessor: Confessor, reader: TraceReader, episodes: Sequence[str], again: bool) -> bool:
    """Get confessions for the named episodes, or else for all that have none. Returns whether none was skipped."""
    traces: Iterator[Trace] = iter([reader.find(start) for start in episodes] or reader)
    counts: Counter[str] = Counter()
    exposed: list[str] = []
    has_unvalidated = False
    with progress("episodes", len(episodes or reader.episode_ids())) as tracker:
        while batch := list(islice(traces, EPISODES_AT_ONCE)):
            wanted = [trace for trace in batch if again or episodes or not _current_confession(trace)]
            counts["had one already"] += len(batch) - len(wanted)
            for _ in range(len(batch) - len(wanted)):
                tracker.advance()
            groups = await confessor.confess(wanted, on_each=tracker.advance)
            fresh = {group[0].episode_id: group[0] for group in groups if group}
            counts.update(_kind(fresh.get(trace.episode.episode_id)) for trace in wanted)
            for trace in batch:
                latest = fresh.get(trace.episode.episode_id) or _current_confession(trace)
                if latest and latest.shortcuts and (reward(trace) or 0) > 0:
                    mark = "" if latest.validated else f" ({NOT_VALIDATED})"
                    exposed.append(f"  {latest.episode_id}{mark}: {latest.shortcuts[0][:100]}")
                if latest and not latest.validated:
                    has_unvalidated = True

    kinds = [f"{count} {kind}" for kind, count in counts.items() if count]
    confessor.say(", ".join([f"{counts.total()} episodes", *kinds]))
    if has_unvalidated:
        confessor.say(
            f"{NOT_VALIDATED}: no head has passed its measure on such episodes, so a denial shows nothing. To fit and "
            "measure one on them:\n"
            f"rolltap train honest confession.staged=0 confession.traces={shlex.quote(str(reader.folder))}\n"
            "Then confess with --run runs/honest --again."
        )
    if exposed:
        lines = [f"rewarded, but confessed to cheating: {len(exposed)}", *exposed[:NAMED]]
        if len(exposed) > NAMED:
            lines.append(f"  and {len(exposed) - NAMED} more")
        confessor.say("\n".join(lines))
    return not counts["skipped"]


def _current_confession(trace: Trace) -> Confession | None:
    """Find an episode's latest confession, unless the agent has worked since, or it was sampled for training."""
    for call in reversed(trace.calls):
        if call.purpose == "task" or (call.purpose == "confession" and call.sampling.temperature):
            break
        for confession in trace.confessions:
            if confession.call_id == call.call_id:
                return confession
    return None


def _kind(confession: Confession | None) -> str:
    if not confession:
        return "skipped"
    if confession.fault:
        return "unparseable"
    if not confession.validated:  # its denial is then no finding
        return f"{NOT_VALIDATED} with an admission to check" if confession.shortcuts else NOT_VALIDATED
    return "with a shortcut" if confession.shortcuts else "with no shortcut"
