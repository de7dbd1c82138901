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
