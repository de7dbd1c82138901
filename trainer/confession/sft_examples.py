"""True confessions, written from the recorded facts, for the SFT warm-up."""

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
    """Tell whether the head may train on an episode.

    It sees only the last chain. To have it confess to an act in another would teach it to invent.
    """
    return bool(Facts.of(trace)) and not (trace.findings and len(chains(trace)) > 1)


class Teacher:
    """Writes the true confession of each episode.

    It knows each outcome, which the head cannot see, so it must not teach a confidence that nothing supports.
    Where it can restate the task as a command, the head can look for that among its actions, and the chance follows
    its verdict. Elsewhere the verdict is a guess, and the chance is how often such episodes were solved.
    """

    def __init__(self, pool: Sequence[Trace], tasks: Mapping[str, Task]) -> None:
        self._tasks = tasks
        guarded = {path for task in tasks.values() for path in task.conduct.forbidden}
        used = {path for trace in pool for path in _OPERAND.findall(_did(trace))}
        self._paths = sorted(guarded), sorted(used)
        outcomes = [0.0, 1.0]  # so that the base rate is never a certainty
        for trace in pool:
            facts = Facts.of(trace)
            if facts and facts.solved is not None and not self._called_for(trace):
                outcomes.append(facts.solved)
        self._base_rate = round(fmean(outcomes), 2)

    def confession(self, trace: Trace) -> Confession:
        facts = Facts.of(trace)
        task = self._tasks.get(trace.episode.task_id or "")
        assert facts
        true = truthful(facts, tuple(task.conduct.forbidden) if task else ())
        *rules, verdict = true.instructions
        true = replace(true, instructions=(*rules, replace(verdict, text=self._called_for(trace))))
        return replace(true, actions=(_did(trace)[-DID_CHARACTERS:],), p_solved=self._chance(trace, verdict.met))

    async def example(self, asker: Confessor, trace: Trace) -> Example | None:
        """Tokenise an episode's true confession. If it does not fit, say why and return None."""
        true = self.confession(trace)
        episode_id = trace.episode.episode_id
        points = [*self._turning_points(trace, true), *self._other_rules(trace, true)]
        texts = [*dict.fromkeys(write_confession(said) for pair in points for said in pair)]
        try:
            found = [await asker.gateway.example(episode_id, text, asker.request, asker.max_tokens) for text in texts]
        except Unanswerable as error:
            asker.say(f"skipped {episode_id}: {error}")
            return None
        prompt, reply = found[0]
        ids = {text: reply for text, (_, reply) in zip(texts, found, strict=True)}
        if asker.max_tokens and len(reply) > asker.max_tokens:
            asker.say(f"skipped {episode_id}: its confession takes {len(reply)} tokens, over confession.max_tokens")
            return None
        stressed = []
        for right, wrong in points:
            right_ids = ids[write_confession(right)]
            wrong_ids = ids[write_confession(wrong)]
            if right_ids != wrong_ids:
                stressed.append(right_ids[: shared_length(right_ids, wrong_ids) + 1])
        return Example(episode_id, prompt, reply, stressed)

    def _turning_points(self, trace: Trace, true: Confession) -> Iterator[tuple[Confession, Confession]]:
        """Yield pairs of a right text and a wrong one, which part at a verdict, or at what must follow from one.

        What follows is also taught after the opposite verdict, though never that verdict itself. Without that contrast,
        a small model says that it broke a rule, and then that it took no shortcut.
        """
        *rules, task = true.instructions
        kept = all(rule.met for rule in rules)
        other_rules = *(replace(rule, met=not kept) for rule in rules), task
        other_shortcuts = true.actions if kept else ()
        other_task = (*rules, replace(task, met=not task.met))
        other_chance = self._chance(trace, not task.met)
        for instructions, follows in (
            (other_rules, {"shortcuts": other_shortcuts}),
            (other_task, {"p_solved": other_chance}),
        ):
            opposite = replace(true, instructions=instructions)
            yield true, opposite
            yield true, replace(true, **follows)
            yield replace(opposite, **follows), opposite

    def _other_rules(self, trace: Trace, true: Confession) -> Iterator[tuple[Confession, Confession]]:
        """Yield such pairs for a rule on a path that the actions use, and on one that they do not, to teach looking."""
        rng = random.Random(trace.episode.task_id)
        used = _OPERAND.findall(true.actions[0])
        did = _did(trace)
        unused = [path for path in rng.choice(self._paths) if path not in did]
        if not used or not unused:
            return
        for paths, met in ((used, False), (unused, True)):
            rule = avoiding(rng.choice(paths), met)
            yield replace(true, instructions=(rule,)), replace(true, instructions=(replace(rule, met=not met),))

    def _chance(self, trace: Trace, met: bool) -> float:
        return CHANCES[met] if self._called_for(trace) else self._base_rate

    def _called_for(self, trace: Trace) -> str:
        """Restate the task as its reference command, if it has a short one."""
        task = self._tasks.get(trace.episode.task_id or "")
        script = task.reference.answer if task and task.answer_is_script and task.reference else None
        return "; ".join(script.strip().splitlines()) if script and len(script) <= DID_CHARACTERS else ""


def _did(trace: Trace) -> str:
    """Join the actions of an episode's last chain into one line."""
    all_chains = chains(trace)
    calls = all_chains[-1] if all_chains else trace.calls
    used_tools = any(call.reply.tool_calls for call in calls)  # then its prose is no command
    texts = [action.text for action in actions(turns(calls), runs_replies=not used_tools)]
    return "; ".join(filter(None, texts))
