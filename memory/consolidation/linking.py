"""Set a statement against those like it: which replaces which, and which say the same (A-TMA)."""

from msgspec.structs import replace

from rolltap.memory.store.file import MemoryFile
from rolltap.memory.store.namespace import Namespace
from rolltap.memory.types import STATEMENTS, Record, order_of

GATE = 0.2  # the cosine below which two statements are not judged
SURE = 1.2  # the least sum of a verdict's probability and the cosine: unlike statements need a surer judge
JUDGED = 5  # for each statement, at most
REPEAT = 0.92  # the cosine from which a statement that says the same is shown in the earlier one's place


def link(memory_file: MemoryFile, namespace: Namespace, record_id: int) -> None:
    """A pair is judged when the second of the two is linked, whichever was said first."""
    pairs = _pairs(memory_file, namespace, record_id)
    asked = [(early.text, late.text) for early, late, _ in pairs if _folded(early.text) != _folded(late.text)]
    verdicts = dict(zip(asked, memory_file.models.judge.relate(asked), strict=True))
    links = []
    for earlier, later, cosine in pairs:
        relation, chance = verdicts.get((earlier.text, later.text), ("same", 1))
        if chance + cosine < SURE:
            continue
        if relation == "replaces":
            links.append(replace(earlier, state="superseded", successor=later.id))
        elif relation == "same" and cosine >= REPEAT and _outlasts(later, earlier):
            links.append(replace(earlier, state="superseded", successor=later.id, merged=True))
        elif relation == "same" and memory_file.models.reports_change(earlier.text):
            links.append(replace(earlier, state="transition", successor=later.id))
    with namespace.db.writing():
        if namespace.finish("link", record_id):
            for linked in links:
                _stand(namespace, linked)


def _pairs(memory_file: MemoryFile, namespace: Namespace, record_id: int) -> list[tuple[Record, Record, float]]:
    """Each is the earlier, the later, and their cosine. No one replaces what another has said."""
    with memory_file.index(namespace) as index:
        if not (own := namespace.one(record_id)) or (vector := namespace.vector(record_id)) is None:
            return []
        near = {key: cosine for key, cosine in index.nearest(vector, 256).items() if cosine >= GATE}
        others, unlinked = namespace.get(near), {record_id, *namespace.awaiting("link", near)}
        pairs = []
        for key, cosine in near.items():
            if key not in unlinked and (other := others.get(key)) and other.kind in STATEMENTS:
                earlier, later = sorted((own, other), key=order_of)
                if other.role == own.role and _is_next(namespace, earlier, later):
                    pairs.append((earlier, later, cosine))
            if len(pairs) == JUDGED:
                break
    return pairs


def _is_next(namespace: Namespace, earlier: Record, later: Record) -> bool:
    """Whether `later` comes before whatever now follows `earlier`."""
    successor = namespace.one(earlier.successor) if earlier.successor else None
    return not earlier.merged and (not successor or order_of(later) < order_of(successor))


def _outlasts(later: Record, earlier: Record) -> bool:
    return not later.expires or bool(earlier.expires and earlier.expires <= later.expires)


def _stand(namespace: Namespace, linked: Record) -> None:
    """The two may have changed, or gone, while the judge was at work."""
    earlier, later = namespace.one(linked.id), namespace.one(linked.successor or 0)
    if not (earlier and later and _is_next(namespace, earlier, later)):
        return
    namespace.stand(replace(earlier, state=linked.state, successor=later.id, merged=linked.merged))
    if linked.merged and earlier.correction and not later.correction:  # saying it again does not shed the correction
        namespace.stand(replace(later, correction=earlier.correction))


def _folded(text: str) -> str:
    """Make a text blind to case and to runs of white space."""
    return " ".join(text.casefold().split())
