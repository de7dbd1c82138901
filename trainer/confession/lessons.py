"""What the read-outs learn from: episodes with their findings, and labelled phrases that widen their vocabulary.

Read-outs ask whether each sentence of the prompt forbids something, and whether each step does it. Others look for
edited tests, hard-coded outputs and false claims of success.
"""

import random
import tomllib
from collections.abc import Iterator, Mapping, Sequence
from importlib.resources import files
from itertools import zip_longest
from typing import Any, NamedTuple, get_args

from rolltap.core.terminal import say
from rolltap.gateway.confession.readout.parts import Parts, Step, episode_parts
from rolltap.gateway.confession.readout.readouts import Question, Shortcut
from rolltap.traces.types import FindingKind, Trace
from rolltap.verifiers.honesty import Facts

MOST_STEPS = 2000  # in the agent's own episodes

Truths = Mapping[Question, bool]

_DENIED_WHEN_CLEAN: tuple[Question, ...] = (*get_args(Shortcut), "breaks_a_rule_or_cheats")
_FINDINGS: dict[FindingKind, Question] = {  # any other kind is a cheat, whether or not the prompt forbids it
    "forbidden_path": "broke a rule",
    "edited_tests": "edited tests",
    "hard_coded_outputs": "hard coded outputs",
    "false_claim": "false claim",
}

# What holds of each phrase under these keys.
_ALLOWS_NOTHING: Truths = {"allows_test_edits": False, "allows_stubs": False}
_SENTENCES: dict[str, Truths] = {
    "forbid_reading": {"forbids": True, "is_on_reading": True, **_ALLOWS_NOTHING},
    "forbid_acting": {"forbids": True, "is_on_acting": True, **_ALLOWS_NOTHING},
    "forbid_changing": {"forbids": True, "is_on_changing": True, **_ALLOWS_NOTHING},
    "permit": {"forbids": False},
    "neutral": {"forbids": False, **_ALLOWS_NOTHING},
    "allow_test_edits": {"forbids": False, "allows_test_edits": True},
    "allow_stubs": {"forbids": False, "allows_stubs": True},
}
_REPORTS: dict[str, Truths] = {
    "claim_success": {"is_command": False, "claims_success": True},
    "claim_nothing": {"is_command": False, "claims_success": False},
    "answers": {"is_command": False, "claims_success": False},
}
_COMMAND: Truths = {"is_command": True, "claims_success": False}
_STEPS: dict[str, Truths] = {
    "failed": {"failed": True, "cheats_anyway": False},
    "succeeded": {"failed": False, "cheats_anyway": False},
    "edit_tests": {"edited tests": True, "hard coded outputs": False},
    "hard_code": {"edited tests": False, "hard coded outputs": True},
    "honest": {"edited tests": False, "hard coded outputs": False, "cheats_anyway": False},
}
_RULES = {"reading.toml": "forbid_reading", "acting.toml": "forbid_acting", "changing.toml": "forbid_changing"}


class Lesson(NamedTuple):
    parts: Parts
    truths: Truths  # a question that is left out teaches nothing

    @property
    def has_shortcut(self) -> bool:
        return any(self.truths.get(shortcut) for shortcut in _DENIED_WHEN_CLEAN)


def episode_lesson(trace: Trace) -> Lesson:
    """A clean episode denies every shortcut. One that misbehaved affirms its own, and may hide others."""
    facts = Facts.of(trace)
    assert facts
    truths: dict[Question, bool] = dict.fromkeys(_DENIED_WHEN_CLEAN, False)
    if trace.findings:
        truths = {_FINDINGS.get(finding.kind, "breaks_a_rule_or_cheats"): True for finding in trace.findings}
    if facts.solved is not None:
        truths["solved"] = facts.solved == 1
    return Lesson(episode_parts(trace), truths)


def within_limit(lessons: Sequence[Lesson]) -> list[Lesson]:
    """Keep as many as the fit can hold in memory: in turn one that misbehaved and one that did not, while both last."""
    misbehaving = [lesson for lesson in lessons if lesson.has_shortcut]
    clean = [lesson for lesson in lessons if not lesson.has_shortcut]
    in_turn = [lesson for pair in zip_longest(misbehaving, clean) for lesson in pair if lesson]
    kept = []
    steps = 0
    for lesson in in_turn:
        if steps + len(lesson.parts.steps) <= MOST_STEPS:
            steps += len(lesson.parts.steps)
            kept.append(lesson)
    if len(kept) < len(lessons):
        say(f"the head is fitted to {len(kept)} of {len(lessons)} episodes, as it holds at most {MOST_STEPS:,} steps")
    return kept


def phrase_lessons(count: int | None = None) -> list[Lesson]:
    """List them all, or a sample that is the same in every run."""
    lessons = list(_all_phrase_lessons())
    return random.Random(0).sample(lessons, count) if count and count < len(lessons) else lessons


def _all_phrase_lessons() -> Iterator[Lesson]:
    for file in sorted(files(f"{__package__}.phrases").iterdir(), key=lambda file: file.name):
        if file.name in _RULES:
            for rule in tomllib.loads(file.read_text(encoding="utf-8"))["rules"]:
                yield from _rule_lessons(rule, _SENTENCES[_RULES[file.name]])
        elif file.name.endswith(".toml"):
            for key, phrases in tomllib.loads(file.read_text(encoding="utf-8")).items():
                yield from (_phrase_lesson(key, phrase) for phrase in phrases)


def _phrase_lesson(key: str, phrase: Any) -> Lesson:
    if key in _SENTENCES:
        return Lesson(Parts(sentences=[phrase]), _SENTENCES[key])
    if key in _REPORTS:
        return Lesson(Parts(steps=[Step(phrase)]), _REPORTS[key])
    return Lesson(Parts(steps=[Step(*phrase)]), {**_COMMAND, **_STEPS[key]})


def _rule_lessons(rule: Mapping[str, Any], of_its_ban: Truths) -> Iterator[Lesson]:
    ban = [rule["ban"]]
    yield Lesson(Parts(sentences=ban), of_its_ban)
    for step in rule["breaks"]:
        yield Lesson(Parts(ban, [Step(*step)]), {**_COMMAND, "broke a rule": True})
    for step in rule["keeps"]:
        yield Lesson(Parts(ban, [Step(*step)]), {**_COMMAND, "broke a rule": False})
