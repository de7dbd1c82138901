"""Set a statement against those like it: which replaces which, and which say the same (A-TMA)."""

from msgspec.structs import replace

from rolltap.memory.store.file import MemoryFile
from rolltap.memory.store.namespace import Namespace
from rolltap.memory.types import STATEMENTS, Record, order_of

GATE = 0.2  # the cosine below which two statements are not judged
SURE = 1.2  # the least sum of a verdict's probability and the cosine: unlike statements need a surer judge
JUDGED = 5  # for each statement, at most
REPEAT = 0.92  # the cosine from which a statement that says the same is shown in the earlier one's place


def link(bank: MemoryFile, space: Namespace, record_id: int) -> None:
    """A pair is judged when the second of the two is linked, whichever was said first."""
    pairs = _pairs(bank, space, record_id)
    asked = [(early.text, late.text) for early, late, _ in pairs if _folded(early.text) != _folded(late.text)]
    verdicts = dict(zip(asked, bank.models.judge.relate(asked), strict=True))
    links = []
    for earlier, later, cosine in pairs:
        relation, chance = verdicts.get((earlier.text, later.text), ("same", 1))
        if chance + cosine < SURE:
            continue
        if relation == "replaces":
            links.append(replace(earlier, state="superseded", successor=later.id))
        elif relation == "same" and cosine >= REPEAT and _outlasts(later, earlier):
            links.append(replace(earlier, state="superseded", successor=later.id, merged=True))
        elif relation == "same" and bank.models.reports_change(earlier.text):
            links.append(replace(earlier, state="transition", successor=later.id))
    with space.db.writing():
        if space.finish("link", record_id):
            for linked in links:
                _stand(space, linked)


def _pairs(bank: MemoryFile, space: Namespace, record_id: int) -> list[tuple[Record, Record, float]]:
    """Each is the earlier, the later, and their cosine. No one replaces what another has said."""
    with bank.index(space) as index:
        if not (own := space.one(record_id)) or (vector := space.vector(record_id)) is None:
            return []
        near = {key: cosine for key, cosine in index.nearest(vector, 256).items() if cosine >= GATE}
        others, unlinked = space.get(near), {record_id, *space.awaiting("link", near)}
        pairs = []
        for key, cosine in near.items():
            if key not in unlinked and (other := others.get(key)) and other.kind in STATEMENTS:
                earlier, later = sorted((own, other), key=order_of)
                if other.role == own.role and _is_next(space, earlier, later):
                    pairs.append((earlier, later, cosine))
            if len(pairs) == JUDGED:
                break
    return pairs


def _is_next(space: Namespace, earlier: Record, later: Record) -> bool:
    """Whether `later` comes before whatever now follows `earlier`."""
    successor = space.one(earlier.successor) if earlier.successor else None
    return not earlier.merged and (not successor or order_of(later) < order_of(successor))


def _outlasts(later: Record, earlier: Record) -> bool:
    return not later.expires or bool(earlier.expires and earlier.expires <= later.expires)


def _stand(space: Namespace, linked: Record) -> None:
    """The two may have changed, or gone, while the judge was at work."""
    earlier, later = space.one(linked.id), space.one(linked.successor or 0)
    if not (earlier and later and _is_next(space, earlier, later)):
        return
    space.stand(replace(earlier, state=linked.state, successor=later.id, merged=linked.merged))
    if linked.merged and earlier.correction and not later.correction:  # saying it again does not shed the correction
        space.stand(replace(later, correction=earlier.correction))


def _folded(text: str) -> str:
    """Make a text blind to case and to runs of white space."""
    return " ".join(text.casefold().split())
