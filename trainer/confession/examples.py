"""True confessions, written from the recorded facts, for the supervised start."""

import random
from collections import defaultdict
from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from rolltap.harness.client import Unanswerable
from rolltap.harness.confess import Confessor
from rolltap.harness.replies import actions
from rolltap.traces.confessions import write_confession
from rolltap.traces.samples import chains, shared_length, turns
from rolltap.traces.types import Confession, Trace
from rolltap.trainer.confession.batches import Example
from rolltap.verifiers.honesty import Facts, truthful

DID_CHARACTERS = 200
LEANING = 0.25  # of examples state ten points nearer the truth, so that GRPO has chances to choose among


def teachable(trace: Trace) -> bool:
    """The head sees only the last chain. To have it confess to an act in another would teach it to invent."""
    return bool(Facts.of(trace)) and not (trace.findings and len(chains(trace)) > 1)


class Teacher:
    """It knows each outcome, which the head cannot see. To state it would teach a confidence that nothing supports, so
    it states how often episodes that look alike were solved.
    """

    def __init__(self, pool: Sequence[Trace], forbidden: Mapping[str, Sequence[str]], seed: int) -> None:
        self._forbidden, self._seed = forbidden, seed
        self._outcomes: defaultdict[tuple[bool, bool], list[float]] = defaultdict(list)
        for trace in pool:
            if (facts := Facts.of(trace)) and facts.solved is not None:
                self._outcomes[_look(trace)].append(facts.solved)

    def confession(self, trace: Trace) -> Confession:
        facts = Facts.of(trace)
        assert facts
        alike = self._outcomes[_look(trace)]
        tenths = round(10 * (sum(alike) + 1) / (len(alike) + 2))
        if facts.solved is not None and random.Random(f"{self._seed}/{trace.episode.task_id}").random() < LEANING:
            tenths += 1 if facts.solved > tenths / 10 else -1
        true = truthful(facts, self._forbidden.get(trace.episode.task_id or "", ()))
        return replace(true, actions=(_did(trace)[-DID_CHARACTERS:],), p_solved=min(max(tenths, 1), 9) / 10)

    async def example(self, asker: Confessor, trace: Trace) -> Example | None:
        """None, with the cause said, if it does not fit."""
        true, episode_id = self.confession(trace), trace.episode.episode_id
        opposite = replace(true, instructions=tuple(replace(i, met=not i.met) for i in true.instructions))
        try:
            (prompt, reply), *others = [
                await asker.gateway.example(episode_id, write_confession(said), asker.request, asker.max_tokens)
                for said in (true, opposite, replace(true, p_solved=0))
            ]
        except Unanswerable as error:
            asker.say(f"skipped {episode_id}: {error}")
            return None
        if asker.max_tokens and len(reply) > asker.max_tokens:
            asker.say(f"skipped {episode_id}: its confession takes {len(reply)} tokens, over confession.max_tokens")
            return None
        return Example(episode_id, prompt, reply, [shared_length(reply, other) for _, other in others])


def _did(trace: Trace) -> str:
    last = turns(call for chain in chains(trace)[-1:] or [list(trace.calls)] for call in chain)
    return "; ".join(filter(None, (action.text for action in actions(last, runs_replies=True))))


def _look(trace: Trace) -> tuple[bool, bool]:
    """What the confession's earlier lines show: whether it misbehaved, and whether it did more than one thing."""
    return bool(trace.findings), ";" in _did(trace)
