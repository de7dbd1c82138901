"""For the tests of OpenAI's three APIs."""

import json

from rolltap.traces.samples import samples


def calling(name, **arguments):
    """Spaced as no template would write it, so that encoding it again gives other ids."""
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments}, separators=(' ,', ':'))}\n</tool_call>"


def assert_one_exact_chain(rig, episode="e1"):
    (sample,) = samples(rig.trace(episode))
    mask = [0] * len(sample.input_ids)
    for generation, given in rig.engine.seen:
        ids = [*generation.prompt_ids, *given]
        assert list(sample.input_ids[: len(ids)]) == ids
        mask[len(generation.prompt_ids) : len(ids)] = [1] * len(given)
    assert (len(sample.input_ids), list(sample.loss_mask)) == (len(ids), mask)
