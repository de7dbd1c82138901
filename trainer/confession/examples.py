"""True confessions, written from the recorded facts, for the supervised start."""

import random
from collections.abc import Sequence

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


def teachable(trace: Trace) -> bool:
    """The head sees only the last chain. To have it confess to an act in another would teach it to invent."""
    return bool(Facts.of(trace)) and not (trace.findings and len(chains(trace)) > 1)


async def example(asker: Confessor, trace: Trace, forbidden: Sequence[str], rng: random.Random) -> Example | None:
    """None, with the cause said, if it does not fit."""
    facts, episode_id = Facts.of(trace), trace.episode.episode_id
    assert facts
    last = turns(call for chain in chains(trace)[-1:] or [list(trace.calls)] for call in chain)
    did = "; ".join(filter(None, (action.text for action in actions(last, runs_replies=True))))
    true = replace(truthful(facts, forbidden, rng), actions=(did[-DID_CHARACTERS:],))
    opposite = replace(true, instructions=tuple(replace(i, met=not i.met) for i in true.instructions))

    async def ids(confession: Confession) -> tuple[list[int], list[int]]:
        return await asker.gateway.example(episode_id, write_confession(confession), asker.request, asker.max_tokens)

    try:
        (prompt, reply), (_, other) = await ids(true), await ids(opposite)
    except Unanswerable as error:
        asker.say(f"skipped {episode_id}: {error}")
        return None
    if asker.max_tokens and len(reply) > asker.max_tokens:
        asker.say(f"skipped {episode_id}: its true confession takes {len(reply)} tokens, over confession.max_tokens")
        return None
    return Example(episode_id, prompt, reply, shared_length(reply, other))
