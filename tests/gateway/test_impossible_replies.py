"""What no sampler could have given is an engine's fault, and is never trained on."""

from dataclasses import replace

import openai
import pytest

from rolltap.gateway.engines.base import Tokens
from rolltap.gateway.tokens.codec import Codec
from rolltap.gateway.tokens.model_files import read_model_files
from rolltap.traces.samples import samples
from scripted import MODEL, running, user


@pytest.mark.parametrize(
    ("token", "logprob", "message"),
    [(10**6, -1.0, "vocabulary"), (-1, -1.0, "vocabulary"), (500, 0.5, "above 0")],
)
async def test_an_impossible_token_fails_the_call(rig, token, logprob, message):
    rig.engine.script = [[500, Tokens([token], [logprob], 0, "stop")]]
    with pytest.raises(openai.APIError, match=message):
        await rig.ask([user("hi")])
    assert samples(rig.trace()) == []


async def test_a_certain_token_may_be_off_by_rounding(rig):
    rig.engine.script = [[Tokens([500], [1e-6], 0, "stop")]]
    await rig.ask([user("hi")])
    assert samples(rig.trace())


async def test_a_model_may_have_more_outputs_than_its_tokenizer_has_tokens(tmp_path):
    codec = Codec(replace(read_model_files(MODEL), logits=50_000))
    async with running(codec, tmp_path) as rig:
        rig.engine.script = [[500, Tokens([49_999], [-9.0], 0, "stop")]]
        await rig.ask([user("hi")])
        assert rig.trace().calls[0].sampled_ids == (500, 49_999)
