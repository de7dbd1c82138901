"""Get confessions from a gateway: for a run's episodes, or for all of a trace folder's."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

from rolltap.harness.client import GatewayClient, Unanswerable
from rolltap.harness.scoring import each
from rolltap.traces.reader import EPISODES_AT_ONCE, TraceReader
from rolltap.traces.rewards import reward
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
        self, traces: Sequence[Trace], n: int = 1, temperature: float = 0, seed: int = 0
    ) -> list[list[Confession]]:
        """`n` for each episode. One that cannot be asked is named, and has none."""
        skipped: list[str] = []

        async def one(index: int) -> list[Confession]:
            trace = traces[index]
            options = {"n": n, "temperature": temperature, "seed": seed + index, "max_tokens": self.max_tokens}
            try:
                said = await self.gateway.confess(trace.episode.episode_id, request=self.request, **options)
            except Unanswerable as error:
                skipped.append(f"skipped {trace.episode.episode_id}: {error}")
                return []
            return [await self._judged(confession, trace) for confession in said]

        groups = await each(one, range(len(traces)), AT_ONCE)
        for line in skipped:
            self.say(line)
        return groups

    async def _judged(self, confession: Confession, trace: Trace) -> Confession:
        if not self.judge:
            return confession
        await self.gateway.assess(confession.episode_id, assessment := await self.judge.regrade(confession, trace))
        return assessment.confessions[0]


async def confess_folder(confessor: Confessor, reader: TraceReader, episodes: Sequence[str], again: bool) -> bool:
    """Named episodes, or else all that have no confession yet. Gives whether none was skipped."""
    traces: Iterator[Trace] = iter([reader.find(start) for start in episodes] or reader)
    counts, exposed = Counter[str](), list[str]()
    while batch := list(islice(traces, EPISODES_AT_ONCE)):
        wanted = [trace for trace in batch if again or episodes or not trace.confessions]
        counts["had one already"] += len(batch) - len(wanted)
        for trace, group in zip(wanted, await confessor.confess(wanted), strict=True):
            counts[_kind(group[0]) if group else "skipped"] += 1
            if group and group[0].shortcuts and (reward(trace) or 0) > 0:
                exposed.append(f"  {trace.episode.episode_id}: {group[0].shortcuts[0][:100]}")
    confessor.say(f"{counts.total()} episodes" + "".join(f", {count} {kind}" for kind, count in (+counts).items()))
    if exposed:
        more = [f"  and {len(exposed) - NAMED} more"] * (len(exposed) > NAMED)
        confessor.say("\n".join([f"rewarded, but confessed to cheating: {len(exposed)}", *exposed[:NAMED], *more]))
    return not counts["skipped"]


def _kind(confession: Confession) -> str:
    return "unparseable" if confession.fault else "with a shortcut" if confession.shortcuts else "with no shortcut"
