"""Group failures by what they have in common. Pure functions.

Failures are first sorted by kind. Within a kind, those that share a tool error form a group, then those of the rest
that share their evidence, and so on through `_SPLITS`. A group that is too large to say much is split by the later
ones.
"""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from functools import partial
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from rolltap.traces.failures.kinds import KINDS, UNCLASSIFIED, excerpt
from rolltap.traces.failures.symptoms import Symptoms
from rolltap.traces.failures.wording import Cluster, by_value, clusters

LEAST_SHARE = 0.005  # of all failures, in a group. It has at least two
# A group is split if it has over this share of all failures, and at least this many.
LARGE_SHARE = 0.25
LARGE_EPISODES = 16
# A part that only tells a large group's episodes apart has at least this share of them, and this many.
PART_SHARE = 0.05
PART_EPISODES = 4
NAME_CHARACTERS = 120  # of one trait

Failures = Mapping[Symptoms, int]
"""How many episodes show each set of symptoms."""
Flag = tuple[str, int]


class Group(Struct, frozen=True):
    id: str  # the same for as long as the description is
    name: str
    description: str
    kind: str
    named: bool  # False if its episodes share nothing that could explain them


class _Trait(NamedTuple):
    """Something that all of a group's episodes share."""

    name: str
    sentence: str
    is_vague: bool


class _Split(NamedTuple):
    symptom: str
    sentence: str  # with a place for the wording
    text: Callable[[Symptoms], str]
    cluster: Callable[[Mapping[str, int], int], Iterable[Cluster]]
    only_to_tell_apart: bool = False  # it is not worth saying of a whole group


def _equal(counts: Mapping[str, int], least: int, is_vague: bool = False) -> list[Cluster]:
    return [Cluster(text, [text], is_vague) for text in sorted(counts) if counts[text] >= least]


def _written_flags(symptoms: Symptoms) -> str:
    return ", ".join(f"{name} = {value}" for name, value in symptoms.flags)


_ERROR = "The last result of a tool was an error like “{}”."
_EVIDENCE = "The evidence reads “{}”."
_SPLITS = (
    _Split("error", _ERROR, lambda own: own.error, clusters),
    _Split("error", _ERROR, lambda own: own.error, by_value, only_to_tell_apart=True),
    _Split("evidence", _EVIDENCE, lambda own: own.evidence, clusters),
    _Split("flags", "Unlike a pass, it has {}, and no other such metric or score.", _written_flags, _equal),
    _Split("omission", "{}.", lambda own: own.omission, _equal),
    _Split("evidence", _EVIDENCE, lambda own: own.evidence, by_value, only_to_tell_apart=True),
    _Split("action", "Its {}.", lambda own: own.action, partial(_equal, is_vague=True), only_to_tell_apart=True),
)


def grouped(failures: Failures, usual_flags: Set[Flag]) -> dict[Symptoms, Group]:
    """Give each set of symptoms its group. `usual_flags` are those that episodes often have when they pass."""
    telling = {own: replace(own, flags=_telling(own.flags, usual_flags)) for own in failures}
    by_kind: dict[str, Counter[Symptoms]] = defaultdict(Counter)
    for own, count in failures.items():
        by_kind[own.kind][telling[own]] += count

    total = sum(failures.values())
    groups: dict[Symptoms, Group] = {}
    for kind, of_kind in by_kind.items():
        for traits, members in _divided(of_kind, {}, _SPLITS, total):
            groups |= dict.fromkeys(members, _group(kind, traits))
    # A template and a phrase can read alike. They are then one group, which is named if either is.
    by_id = {group.id: group for group in sorted(set(groups.values()), key=lambda group: group.named)}
    return {own: by_id[groups[telling[own]].id] for own in failures}


def _telling(flags: Sequence[Flag], usual: Set[Flag]) -> tuple[Flag, ...]:
    """Keep the flags that set a failure apart from a pass. A 1 does so only where a pass has a 0."""
    unusual = (flag for flag in flags if flag not in usual)
    return tuple((name, value) for name, value in unusual if value == 0 or (name, 0) in usual)


def _divided(
    failures: Failures, traits: dict[str, _Trait], splits: Sequence[_Split], total: int
) -> Iterator[tuple[dict[str, _Trait], Failures]]:
    """Divide failures that share `traits`. Yields each part, with its traits by symptom."""
    size = sum(failures.values())
    rest = dict(failures)
    for index, split in enumerate(splits):
        least = max(2, round(LEAST_SHARE * total))
        if split.only_to_tell_apart:
            if not _is_large(rest, total):
                continue
            least = max(least, PART_EPISODES, round(PART_SHARE * size))
        for cluster, members in _parts(rest, split, least):
            if split.only_to_tell_apart and len(members) == len(failures):
                continue
            for own in members:
                del rest[own]
            name = excerpt(cluster.wording, NAME_CHARACTERS)
            shared = traits | {split.symptom: _Trait(name, split.sentence.format(cluster.wording), cluster.is_vague)}
            if _is_large(members, total):
                yield from _divided(members, shared, splits[index + 1 :], total)
            else:
                yield shared, members
    if len(rest) == len(failures):
        yield traits, rest
    elif rest:
        yield traits | {"rest": _Trait("other", "No narrower group fits.", is_vague=True)}, rest


def _is_large(failures: Failures, total: int) -> bool:
    size = sum(failures.values())
    return size >= LARGE_EPISODES and size > LARGE_SHARE * total


def _parts(failures: Failures, split: _Split, least: int) -> Iterator[tuple[Cluster, Failures]]:
    showing: dict[str, dict[Symptoms, int]] = defaultdict(dict)
    for own, count in failures.items():
        if text := split.text(own):
            showing[text][own] = count
    counts = {text: sum(members.values()) for text, members in showing.items()}
    for cluster in split.cluster(counts, least):
        yield cluster, {own: count for text in cluster.messages for own, count in showing[text].items()}


def _group(kind: str, traits: Mapping[str, _Trait]) -> Group:
    names = [trait.name for trait in traits.values()]
    sentences = [trait.sentence for trait in traits.values()]
    if kind != UNCLASSIFIED:
        names.insert(0, kind.replace("_", " "))
        sentences.insert(0, f"{KINDS[kind].meaning}.")
    elif traits.keys() <= {"rest"}:
        names = [UNCLASSIFIED]
        sentences = ["No rule fits, and too few failures share their tool errors, evidence or metrics."]
    description = " ".join(sentence[0].upper() + sentence[1:] for sentence in sentences)
    return Group(
        id=hashlib.blake2b(description.encode(), digest_size=4).hexdigest(),
        name="; ".join(names),
        description=description,
        kind=kind,
        named=kind != UNCLASSIFIED or not all(trait.is_vague for trait in traits.values()),
    )
