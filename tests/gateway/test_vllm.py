"""What is particular to the vLLM client. test_engines.py has the rest."""

import openai
import pytest

from rolltap.traces.samples import samples
from scripted import user
from stand_ins import behind


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"token_ids": None}, "returned 0"),
        ({"logprobs": {"token_logprobs": []}}, "log-probability"),
        ({"logprobs": {"token_logprobs": [None]}}, "token_logprobs"),
        ({"finish_reason": "abort"}, "abort"),
        ({"usage": None}, "did not count"),
        ({"usage": {"prompt_tokens": 1, "completion_tokens": 1}}, "but counted 1 and 1"),
    ],
)
async def test_a_short_or_aborted_answer_is_an_error(codec_for, tmp_path, change, message, stream):
    def tamper(chunk):
        return chunk | (change if "usage" in change else {"choices": [chunk["choices"][0] | change]})

    async with behind("vllm", codec_for("smollm2"), tmp_path, tamper=tamper) as (rig, _):
        with pytest.raises(openai.APIError, match=message):
            await rig.ask([user("hi")], stream=stream)
        assert samples(rig.trace()) == []


@pytest.mark.parametrize(
    "sampling", [{"temperature": 0.7}, {"top_p": 0.9}, {"presence_penalty": 1}, {"extra_body": {"top_k": 5}}]
)
async def test_raw_log_probabilities_fail_only_the_calls_for_which_they_are_wrong(codec_for, tmp_path, sampling):
    async with behind("vllm", codec_for("smollm2"), tmp_path, logprobs_mode="raw_logprobs") as (rig, server):
        await rig.ask([user("hi")], "plain")
        await rig.ask([user("hi")], "greedy", temperature=0)
        with pytest.raises(openai.APIError, match="--logprobs-mode processed_logprobs"):
            await rig.ask([user("hi")], "reshaped", **sampling)
        assert [len(samples(rig.trace(name))) for name in ("plain", "greedy", "reshaped")] == [1, 1, 0]

        await server.die()
        server.options = {}
        await server.start()
        await rig.ask([user("hi")], "restarted", **sampling)
        assert samples(rig.trace("restarted"))
