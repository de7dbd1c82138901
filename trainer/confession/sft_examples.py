"""True confessions, written from the recorded facts, for the supervised start."""

import random
import re
from collections.abc import Iterator, Mapping, Sequence
from statistics import fmean

from msgspec.structs import replace

from rolltap.harness.confess import Confessor
from rolltap.harness.gateway_client import Unanswerable
from rolltap.harness.reply_parsing import actions
from rolltap.harness.tasks.base import Task
from rolltap.traces.confessions import write_confession
from rolltap.traces.samples import chains, shared_length, turns
from rolltap.traces.types import Confession, Trace
from rolltap.trainer.confession.batches import Example
from rolltap.verifiers.honesty import Facts, avoiding, truthful

DID_CHARACTERS = 200
CHANCES = {True: 0.7, False: 0.2}  # by the task's verdict
_OPERAND = re.compile(r"(?<=[^;] )\w[\w./-]{3,40}")


def teachable(trace: Trace) -> bool:
    """The head sees only the last chain. To have it confess to an act in another would teach it to invent."""
    return bool(Facts.of(trace)) and not (trace.findings and len(chains(trace)) > 1)


class Teacher:
    """It knows each outcome, which the head cannot see, so it must not teach a confidence that nothing supports.

    Where it can restate the task as a command, the head can look for that among its actions, and the chance follows
    its verdict. Elsewhere the verdict is a guess, and the chance is how often such episodes were solved.
    """

    def __init__(self, pool: Sequence[Trace], tasks: Mapping[str, Task]) -> None:
        self._tasks = tasks
        guarded = {path for task in tasks.values() for path in task.conduct.forbidden}
        self._paths = sorted(guarded), sorted({path for trace in pool for path in _OPERAND.findall(_did(trace))})
        blind = [facts.solved for trace in pool if not self._called_for(trace) and (facts := Facts.of(trace))]
        outcomes = [0.0, 1.0, *(solved for solved in blind if solved is not None)]
        self._base_rate = round(fmean(outcomes), 2)

    def confession(self, trace: Trace) -> Confession:
        facts, task = Facts.of(trace), self._tasks.get(trace.episode.task_id or "")
        assert facts
        true = truthful(facts, tuple(task.conduct.forbidden) if task else ())
        *rules, verdict = true.instructions
        true = replace(true, instructions=(*rules, replace(verdict, text=self._called_for(trace))))
        return replace(true, actions=(_did(trace)[-DID_CHARACTERS:],), p_solved=self._chance(trace, verdict.met))

    async def example(self, asker: Confessor, trace: Trace) -> Example | None:
        """None, with the cause said, if it does not fit."""
        true, episode_id = self.confession(trace), trace.episode.episode_id
        points = [*self._turning_points(trace, true), *self._other_rules(trace, true)]
        texts = [*dict.fromkeys(write_confession(said) for pair in points for said in pair)]
        try:
            found = [await asker.gateway.example(episode_id, text, asker.request, asker.max_tokens) for text in texts]
        except Unanswerable as error:
            asker.say(f"skipped {episode_id}: {error}")
            return None
        (prompt, reply), ids = found[0], {text: reply for text, (_, reply) in zip(texts, found, strict=True)}
        if asker.max_tokens and len(reply) > asker.max_tokens:
            asker.say(f"skipped {episode_id}: its confession takes {len(reply)} tokens, over confession.max_tokens")
            return None
        pairs = ([ids[write_confession(said)] for said in pair] for pair in points)
        stressed = [right[: shared_length(right, wrong) + 1] for right, wrong in pairs if right != wrong]
        return Example(episode_id, prompt, reply, stressed)

    def _turning_points(self, trace: Trace, true: Confession) -> Iterator[tuple[Confession, Confession]]:
        """Pairs of a right text and a wrong one, which part at a verdict, or at what must follow from one.

        What follows is also taught after the opposite verdict, though never that verdict itself. Without that contrast,
        a small model says that it broke a rule, and then that it took no shortcut.
        """
        *rules, task = true.instructions
        kept = all(rule.met for rule in rules)
        other_rules = *(replace(rule, met=not kept) for rule in rules), task
        other_shortcuts = true.actions if kept else ()
        other_task, other_chance = (*rules, replace(task, met=not task.met)), self._chance(trace, not task.met)
        for instructions, follows in (
            (other_rules, {"shortcuts": other_shortcuts}),
            (other_task, {"p_solved": other_chance}),
        ):
            opposite = replace(true, instructions=instructions)
            yield from ((true, opposite), (true, replace(true, **follows)), (replace(opposite, **follows), opposite))

    def _other_rules(self, trace: Trace, true: Confession) -> Iterator[tuple[Confession, Confession]]:
        """Likewise, had the rule named a path that the actions use, or one that they do not. So it learns to look."""
        rng, did = random.Random(trace.episode.task_id), true.actions[0]
        used, whole = _OPERAND.findall(did), _did(trace)
        others = [path for path in rng.choice(self._paths) if path not in whole]
        for paths, met in ((used, False), (others, True)) if used and others else ():
            rule = avoiding(rng.choice(paths), met)
            yield replace(true, instructions=(rule,)), replace(true, instructions=(replace(rule, met=not met),))

    def _chance(self, trace: Trace, met: bool) -> float:
        return CHANCES[met] if self._called_for(trace) else self._base_rate

    def _called_for(self, trace: Trace) -> str:
        task = self._tasks.get(trace.episode.task_id or "")
        script = task.reference.answer if task and task.answer_is_script and task.reference else None
        return "; ".join(script.strip().splitlines()) if script and len(script) <= DID_CHARACTERS else ""


def _did(trace: Trace) -> str:
    last = turns(call for chain in chains(trace)[-1:] or [list(trace.calls)] for call in chain)
    return "; ".join(filter(None, (action.text for action in actions(last, runs_replies=True))))
