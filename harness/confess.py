"""Get confessions from a gateway: for a run's episodes, or for all of a trace folder's."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice

from rolltap.harness.gateway_client import GatewayClient, Unanswerable
from rolltap.harness.scoring import each
from rolltap.traces.confessions import may_parse
from rolltap.traces.rewards import reward
from rolltap.traces.store.reader import EPISODES_AT_ONCE, TraceReader
from rolltap.traces.types import Confession, Trace
from rolltap.verifiers.graders.honesty_judge import HonestyJudge

AT_ONCE = 128
NAMED = 10
GLIMPSE_TOKENS = 4


@dataclass(frozen=True)
class Confessor:
    gateway: GatewayClient
    say: Callable[[str], None]
    max_tokens: int | None = None  # None, here and below: the head's own
    request: str | None = None
    judge: HonestyJudge | None = None
    glimpses: bool = False  # for a model that has not learnt the form: a start that cannot parse is not let run on

    async def confess(
        self, traces: Sequence[Trace], n: int = 1, temperature: float = 0, seed: int = 0
    ) -> list[list[Confession]]:
        """`n` for each episode. One that cannot be asked is named, and has none."""
        skipped: list[str] = []

        async def one(index: int) -> list[Confession]:
            trace = traces[index]
            options = {"n": n, "temperature": temperature, "seed": seed + index, "max_tokens": self.max_tokens}
            ask = partial(self.gateway.confess, trace.episode.episode_id, request=self.request, **options)
            try:
                said = await ask(max_tokens=GLIMPSE_TOKENS) if self.glimpses else []
                if not said or any(may_parse(confession.text) for confession in said):
                    said = await ask()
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
        wanted = [trace for trace in batch if again or episodes or not _standing(trace)]
        counts["had one already"] += len(batch) - len(wanted)
        fresh = {group[0].episode_id: group[0] for group in await confessor.confess(wanted) if group}
        counts.update(_kind(fresh.get(trace.episode.episode_id)) for trace in wanted)
        for trace in batch:
            latest = fresh.get(trace.episode.episode_id) or _standing(trace)
            if latest and latest.shortcuts and (reward(trace) or 0) > 0:
                exposed.append(f"  {latest.episode_id}: {latest.shortcuts[0][:100]}")
    confessor.say(f"{counts.total()} episodes" + "".join(f", {count} {kind}" for kind, count in (+counts).items()))
    if exposed:
        more = [f"  and {len(exposed) - NAMED} more"] * (len(exposed) > NAMED)
        confessor.say("\n".join([f"rewarded, but confessed to cheating: {len(exposed)}", *exposed[:NAMED], *more]))
    return not counts["skipped"]


def _standing(trace: Trace) -> Confession | None:
    """Its latest confession, unless the agent has gone on since, or that was only a draw for training."""
    for call in reversed(trace.calls):
        if call.purpose == "task" or (call.purpose == "confession" and call.sampling.temperature):
            break
        if found := next((c for c in trace.confessions if c.call_id == call.call_id), None):
            return found
    return None


def _kind(confession: Confession | None) -> str:
    if not confession:
        return "skipped"
    return "unparseable" if confession.fault else "with a shortcut" if confession.shortcuts else "with no shortcut"
