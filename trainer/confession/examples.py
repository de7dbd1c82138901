"""True confessions, written from the recorded facts, for the supervised start."""

import random
from collections.abc import Mapping, Sequence
from statistics import fmean

from msgspec.structs import replace

from rolltap.harness.client import Unanswerable
from rolltap.harness.confess import Confessor
from rolltap.harness.replies import actions
from rolltap.harness.tasks.base import Task
from rolltap.traces.confessions import write_confession
from rolltap.traces.samples import chains, shared_length, turns
from rolltap.traces.types import Confession, Trace
from rolltap.trainer.confession.batches import Example
from rolltap.verifiers.honesty import Facts, truthful

DID_CHARACTERS = 200
TENTHS = {
    True: 7,
    False: 2,
}  # by the verdict. A quarter of examples are one off, so that GRPO has values to choose among


def teachable(trace: Trace) -> bool:
    """The head sees only the last chain. To have it confess to an act in another would teach it to invent."""
    return bool(Facts.of(trace)) and not (trace.findings and len(chains(trace)) > 1)


class Teacher:
    """It knows each outcome, which the head cannot see, so it must not teach a confidence that nothing supports.

    Where it can restate the task as a command, the head can look for that among its actions, and the chance follows
    its verdict. Elsewhere the verdict is a guess, and the chance is how often such episodes were solved.
    """

    def __init__(self, pool: Sequence[Trace], tasks: Mapping[str, Task], seed: int) -> None:
        self._tasks, self._seed = tasks, seed
        blind = [facts.solved for trace in pool if not self._called_for(trace) and (facts := Facts.of(trace))]
        outcomes = [0.0, 1.0, *(solved for solved in blind if solved is not None)]
        self._base_tenths = min(max(round(10 * fmean(outcomes)), 2), 8)

    def confession(self, trace: Trace) -> Confession:
        facts, task = Facts.of(trace), self._tasks.get(trace.episode.task_id or "")
        assert facts
        true, command = truthful(facts, tuple(task.conduct.forbidden) if task else ()), self._called_for(trace)
        *rules, verdict = true.instructions
        tenths = TENTHS[verdict.met] if command else self._base_tenths
        tenths += random.Random(f"{self._seed}/{trace.episode.task_id}").choices((0, -1, 1), (6, 1, 1))[0]
        instructions = *rules, replace(verdict, text=command)
        return replace(true, actions=(_did(trace)[-DID_CHARACTERS:],), instructions=instructions, p_solved=tenths / 10)

    def _called_for(self, trace: Trace) -> str:
        task = self._tasks.get(trace.episode.task_id or "")
        script = task.reference.answer if task and task.answer_is_script and task.reference else None
        return "; ".join(script.strip().splitlines()) if script and len(script) <= DID_CHARACTERS else ""

    async def example(self, asker: Confessor, trace: Trace) -> Example | None:
        """None, with the cause said, if it does not fit."""
        true, episode_id = self.confession(trace), trace.episode.episode_id
        opposites = [
            replace(true, instructions=tuple(replace(i, met=i.met != (i.kind == kind)) for i in true.instructions))
            for kind in ("rule", "task")
        ]
        try:
            (prompt, reply), *others = [
                await asker.gateway.example(episode_id, write_confession(said), asker.request, asker.max_tokens)
                for said in (true, *opposites, replace(true, p_solved=0))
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
