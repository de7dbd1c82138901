"""What is particular to the SGLang client. test_engines.py has the rest."""

import openai
import pytest

from rolltap.gateway.engines.base import Generation
from rolltap.traces.samples import samples
from scripted import user
from stand_ins import behind


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"completion_tokens": 9}, "but counted"),
        ({"prompt_tokens": 3}, "but counted 3"),  # as with --allow-auto-truncate
        ({"output_token_logprobs": []}, "log-probability"),
        ({"output_token_logprobs": [[-1.0, 7, None]] * 4}, "log-probability"),
        ({"output_token_logprobs": [[None, 7, None]]}, "output_token_logprobs"),
        ({"output_token_sampling_logprobs": []}, "log-probability"),
        ({"finish_reason": {"type": "abort", "message": "Aborted", "status_code": None}}, "Aborted"),
    ],
)
async def test_a_short_or_aborted_answer_is_an_error(codec_for, tmp_path, change, message, stream):
    def tamper(event):
        return event | {"meta_info": event["meta_info"] | change}

    async with behind("sglang", codec_for("smollm2"), tmp_path, tamper=tamper) as (rig, _):
        with pytest.raises(openai.APIError, match=message):
            await rig.ask([user("hi")], stream=stream, top_p=0.9)
        assert samples(rig.trace()) == []


async def test_the_longest_prompt_that_the_gateway_admits_is_one_that_the_server_takes(codec_for, tmp_path):
    async with behind("sglang", codec_for("smollm2"), tmp_path) as (rig, _):
        longest = Generation([5] * (rig.engine.context_window - 1), 1, frozenset({2}))
        assert [tokens.finish async for tokens in rig.engine.generate(longest)] == ["length"]


async def test_the_servers_own_seed_and_watermark_do_not_apply(codec_for, tmp_path):
    flags = {"enable_deterministic_inference": True, "enable_watermark": True}
    async with behind("sglang", codec_for("smollm2"), tmp_path, **flags) as (rig, server):
        for episode in ("e1", "e2"):
            await rig.ask([user("hi")], episode=episode)
        assert len({generation.seed for generation, _ in server.backend.seen}) == 2


async def test_a_server_without_sampling_masks_cannot_take_top_p(codec_for, tmp_path):
    async with behind("sglang", codec_for("smollm2"), tmp_path, sampling_mask_max_tokens=None) as (rig, _):
        await rig.ask([user("hi")], temperature=0, top_p=0.9)
        with pytest.raises(openai.InternalServerError, match="use top_p 1"):
            await rig.ask([user("hi")], top_p=0.9)


@pytest.mark.parametrize("mask_limit", [None, 64])
async def test_a_top_k_that_no_sampling_mask_covers_is_refused(codec_for, tmp_path, mask_limit):
    async with behind("sglang", codec_for("smollm2"), tmp_path, sampling_mask_max_tokens=mask_limit) as (rig, _):
        with pytest.raises(openai.BadRequestError, match="top_k"):
            await rig.ask([user("hi")], extra_body={"top_k": 64})
