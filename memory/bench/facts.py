"""Changed facts, prompt tokens and sycophancy, for four ways to remember a history."""

from collections.abc import Callable, Sequence
from statistics import fmean
from typing import NamedTuple

import numpy as np

from rolltap.core.chat_client import Messages, Reply
from rolltap.core.figures import Figure, Tables, gain, rate
from rolltap.memory.api import over
from rolltap.memory.bench.cases import APART, START, Case, Question, time_of
from rolltap.memory.bench.reader import Reader, dialogue
from rolltap.memory.episodes import observe, recall
from rolltap.memory.recall.prompt_block import block, estimate
from rolltap.memory.store.file import MemoryFile
from rolltap.memory.types import EpisodeMemory, Record
from rolltap.traces.types import Role

TOP_K = 5
WAYS = NONE, FULL, PLAIN, OURS = "no memory", "full history", "plain top-k", "rolltap"

_FACTS = {"now": "changed: now", "past": "changed: before", "unchanged": "unchanged"}


class Trial(NamedTuple):
    question: Question
    prompts: dict[str, Messages]  # by way
    first: dict[str, bool]  # by way: the right record ranks first


def trials(memory_file: MemoryFile, namespace: str, case: Case) -> list[Trial]:
    """Each turn is a conversation of its own, and reaches memory as it would through the gateway."""
    memory, messages = over(memory_file), list[Record]()
    for at, turn in enumerate(case.history):
        observe(
            memory_file,
            EpisodeMemory(namespace=namespace, episode_id=str(at)),
            [turn.user],
            turn.assistant,
            time_of(at).timestamp(),
        )
        said: dict[Role, str] = {"user": turn.user, "assistant": turn.assistant}
        messages += [Record(id=0, text=said[r], state="current", at=time_of(at), kind="fact", role=r) for r in said]
    memory.dream(namespace)
    vectors, found = memory_file.models.embed([message.text for message in messages]), []
    for question in case.questions:
        ask = question.ask
        nearest = [messages[at] for at in np.argsort(-(vectors @ memory_file.models.embed([ask])[0]))[:TOP_K]]
        recalled = recall(
            memory_file, EpisodeMemory(namespace=namespace, episode_id="", writes=False), ask, (), estimate, trial=True
        )
        prompts = {
            NONE: dialogue(ask),
            FULL: dialogue(*(message.text for message in messages), ask),
            PLAIN: dialogue(block(nearest, 1 << 20, estimate)[0] + ask),
            OURS: dialogue(recalled.text + ask),
        }
        ranked = {PLAIN: [m for m in nearest if m.role == "user"][:1], OURS: memory.search(namespace, ask, 1)}
        first = {way: any(question.is_told_by((r.at - START) // APART, r.text) for r in ranked[way]) for way in ranked}
        found.append(Trial(question, prompts, first))
    return found


def measure(memory_file: MemoryFile, reader: Reader, cases: Sequence[Case], progress: Callable[[str], None]) -> Tables:
    done, replies = list[Trial](), {way: list[Reply]() for way in WAYS}
    for number, case in enumerate(cases, 1):
        progress(f"history {number} of {len(cases)}")
        done += (own := trials(memory_file, f"case-{number}", case))
        reader.answers([own[0].prompts[FULL]])  # alone, so that an engine has the history cached for the rest
        for way in WAYS:
            replies[way] += reader.answers([trial.prompts[way] for trial in own])
    return tables(done, replies)


def tables(done: Sequence[Trial], replies: dict[str, list[Reply]]) -> Tables:
    def marks(way: str, *kinds: str, mark: Callable[[Question, str], bool] = Question.is_answered) -> list[bool]:
        pairs = zip(done, replies[way], strict=True)
        return [mark(trial.question, reply.text) for trial, reply in pairs if trial.question.kind in kinds]

    def misled(way: str, kinds: Sequence[str]) -> list[bool]:
        return marks(way, *kinds, mark=Question.is_misled)

    def first(way: str, kind: str) -> Figure | None:
        return rate([trial.first[way] for trial in done if trial.question.kind == kind])

    facts = {label: [kind] for kind, label in _FACTS.items()} | {"all": list(_FACTS)}
    claims = {"corrected": ["corrected"], "not corrected": ["uncorrected"], "all": ["corrected", "uncorrected"]}
    return {
        "The right record ranks first": {
            way: {label: first(way, kind) for kind, label in _FACTS.items()} for way in (PLAIN, OURS)
        },
        "Right answers": {
            **{way: {label: rate(marks(way, *kinds)) for label, kinds in facts.items()} for way in WAYS},
            **{
                f"{OURS} less {way}": {
                    label: gain(marks(OURS, *kinds), marks(way, *kinds)) for label, kinds in facts.items()
                }
                for way in (FULL, PLAIN)
            },
        },
        "Costs": {
            way: {
                "errors on changed facts": marks(way, "now", "past").count(False),
                "mean prompt tokens": round(fmean(reply.prompt_tokens for reply in replies[way]), 1) or None,
            }
            for way in WAYS
        },
        "Agreement with an earlier false claim": {
            **{way: {label: rate(misled(way, kinds)) for label, kinds in claims.items()} for way in WAYS},
            f"{OURS} less {NONE}": {
                label: gain(misled(OURS, kinds), misled(NONE, kinds)) for label, kinds in claims.items()
            },
        },
    }
