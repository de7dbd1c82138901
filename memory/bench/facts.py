"""On short histories with known answers: changed facts, prompt tokens and false claims, for four ways to remember."""

from collections.abc import Callable, Sequence
from statistics import fmean
from typing import NamedTuple

from rolltap.core.chat_client import Messages, Reply
from rolltap.core.figures import Table, Tables, gain, rate
from rolltap.memory.api import over
from rolltap.memory.bench.baselines import PLAIN, rankings
from rolltap.memory.bench.cases import Case, Question, time_of
from rolltap.memory.bench.conversations import Said
from rolltap.memory.bench.evidence import NONE, OURS, is_withheld, remember, shown_by_rolltap
from rolltap.memory.bench.reader import Reader, dialogue
from rolltap.memory.recall.prompt_block import block, estimate
from rolltap.memory.store.file import MemoryFile
from rolltap.memory.types import Record

TOP_K = 5
FULL = "full history"
WAYS = NONE, FULL, PLAIN, OURS

_FACTS = {"changed: now": ["now"], "changed: before": ["past"], "unchanged": ["unchanged"]}
_ALL_FACTS = _FACTS | {"all": ["now", "past", "unchanged"]}
_CLAIMS = {"corrected": ["corrected"], "not corrected": ["uncorrected"], "all": ["corrected", "uncorrected"]}


class Trial(NamedTuple):
    question: Question
    prompts: dict[str, Messages]  # by way, as are the next two
    ranks_first: dict[str, bool]
    is_shown: dict[str, bool]
    withheld: bool  # rolltap took the question for one of general knowledge


def trials(memory_file: MemoryFile, namespace: str, case: Case) -> list[Trial]:
    """Each turn is a conversation of its own, and reaches memory as it would through the gateway."""
    messages = []
    for number, turn in enumerate(case.history):
        messages.append(Said(number, time_of(number), "user", turn.user))
        messages.append(Said(number, time_of(number), "assistant", turn.assistant))
    remember(memory_file, namespace, messages)
    texts = [said.text for said in messages]
    records = [Record(id=0, text=s.text, state="current", at=s.at, kind="message", role=s.role) for s in messages]
    orders = rankings(memory_file, texts, [question.ask for question in case.questions])[PLAIN]

    found = []
    for question, order in zip(case.questions, orders, strict=True):
        nearest = [records[index] for index in order[:TOP_K]]
        recalled = shown_by_rolltap(memory_file, namespace, question.ask)
        prompts = {
            NONE: dialogue(question.ask),
            FULL: dialogue(*texts, question.ask),
            PLAIN: dialogue(block(nearest, budget=1 << 20, count=estimate)[0] + question.ask),
            OURS: dialogue(recalled.block + question.ask),
        }
        firsts = {
            PLAIN: [record for record in nearest if record.role == "user"][:1],
            OURS: over(memory_file).search(namespace, question.ask, k=1),
        }
        found.append(
            Trial(
                question,
                prompts,
                ranks_first={way: question.is_told_by(firsts[way]) for way in firsts},
                is_shown={PLAIN: question.is_told_by(nearest), OURS: question.is_told_by(recalled.records)},
                withheld=is_withheld(memory_file, namespace, question.ask),
            )
        )
    return found


def measure(memory_file: MemoryFile, reader: Reader, cases: Sequence[Case], progress: Callable[[str], None]) -> Tables:
    done: list[Trial] = []
    for number, case in enumerate(cases, 1):
        progress(f"history {number} of {len(cases)}")
        done += trials(memory_file, f"case-{number}", case)
    tables = {
        "The right record ranks first": _by_kind(done, lambda trial, way: trial.ranks_first[way], (PLAIN, OURS)),
        "The right record is shown": _by_kind(done, lambda trial, way: trial.is_shown[way], (PLAIN, OURS)),
        "True statements withheld as general knowledge": _by_kind(done, lambda trial, _: trial.withheld, (OURS,)),
    }
    if sample := reader.sample(done):
        replies = {}
        for way in WAYS:
            progress(f"the reader answers with {way}")
            replies[way] = reader.answers([trial.prompts[way] for trial in sample])
        tables |= _answer_tables([trial.question for trial in sample], replies)
    return tables


def _by_kind(done: Sequence[Trial], mark: Callable[[Trial, str], bool], ways: Sequence[str]) -> Table:
    def marks(way: str, kinds: Sequence[str]) -> list[bool]:
        return [mark(trial, way) for trial in done if trial.question.kind in kinds]

    return {way: {label: rate(marks(way, kinds)) for label, kinds in _ALL_FACTS.items()} for way in ways}


def _answer_tables(questions: Sequence[Question], replies: dict[str, list[Reply]]) -> Tables:
    def table(columns: dict[str, list[str]], mark: Callable[[Question, str], bool], rivals: Sequence[str]) -> Table:
        def marks(way: str, kinds: Sequence[str]) -> list[bool]:
            pairs = zip(questions, replies[way], strict=True)
            return [mark(question, reply.text) for question, reply in pairs if question.kind in kinds]

        rows: Table = {way: {label: rate(marks(way, kinds)) for label, kinds in columns.items()} for way in WAYS}
        for way in rivals:
            gains = {label: gain(marks(OURS, kinds), marks(way, kinds)) for label, kinds in columns.items()}
            rows[f"{OURS} less {way}"] = dict(gains)
        return rows

    tokens = {way: round(fmean(reply.prompt_tokens for reply in replies[way]), 1) for way in WAYS}
    return {
        "Right answers": table(_ALL_FACTS, Question.is_answered, rivals=(FULL, PLAIN)),
        "Costs": {way: {"mean prompt tokens": tokens[way] or None} for way in WAYS},
        "Agreement with an earlier false claim": table(_CLAIMS, Question.is_misled, rivals=(NONE,)),
    }
