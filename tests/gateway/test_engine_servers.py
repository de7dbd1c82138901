"""The clients against real servers, with transformers as the reference for log-probabilities.

llama-server is started if it is on PATH. For the others, serve SmolLM2-135M-Instruct in float32 with a window of 512
tokens, and put the URL in ROLLTAP_TEST_VLLM or ROLLTAP_TEST_SGLANG.
"""

import copy
import json
import os
import shutil
import socket
import subprocess
import time
import urllib.request
from contextlib import aclosing, contextmanager, suppress
from dataclasses import replace

import openai
import pytest
from msgspec import structs

from rolltap.gateway.engines.base import EngineError, Generation
from rolltap.gateway.engines.registry import engine_opener
from rolltap.gateway.engines.remote.llamacpp import PENALTY_WINDOW
from rolltap.gateway.settings import EngineSettings, ModelSettings
from rolltap.gateway.tokens.model_files import read_model_files
from rolltap.traces.samples import samples
from scripted import MODEL, assistant, running, user

pytestmark = [pytest.mark.outside, pytest.mark.model]
WINDOW = 512
TOLERANCE = 0.005


@pytest.fixture(scope="module", params=["llamacpp", "vllm", "sglang"])
def server(request, tmp_path_factory):
    if request.param != "llamacpp":
        if not (url := os.environ.get(name := f"ROLLTAP_TEST_{request.param.upper()}")):
            pytest.skip(f"{name} is not set to a server's URL")
        yield EngineSettings(kind=request.param, url=url)
    elif shutil.which("llama-server"):
        with llama_server(tmp_path_factory.mktemp("llamacpp")) as url:
            yield EngineSettings(kind="llamacpp", url=url)
    else:
        pytest.skip("llama-server is not on PATH")


@contextmanager
def llama_server(folder):
    from gguf_file import write_gguf

    write_gguf(MODEL, model := folder / "model.gguf")
    with socket.create_server(("127.0.0.1", 0)) as free:
        url = f"http://127.0.0.1:{(port := free.getsockname()[1])}"
    flags = f"--host 127.0.0.1 --port {port} -t 1 -np 1 -c {WINDOW} -ctk f32 -ctv f32 -fa off --offline"
    flags += " --top-k 2 --repeat-penalty 1.5 --dynatemp-range 0.5"  # which must not reach our calls
    with (
        (log := folder / "log").open("w") as output,
        subprocess.Popen(["llama-server", "-m", model, *flags.split()], stdout=output, stderr=output) as process,
    ):
        try:
            deadline = time.monotonic() + 120
            while True:
                with suppress(OSError), urllib.request.urlopen(f"{url}/health", timeout=5):
                    break
                assert process.poll() is None and time.monotonic() < deadline, log.read_text()
                time.sleep(0.1)
            yield url
        finally:
            process.kill()
            model.unlink()


@pytest.fixture(scope="module")
def model(server):  # after the server, which may skip the test
    import transformers

    return transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype="float32").requires_grad_(False)


def reference(model, ids, start, temperature, top_p):
    """The log-probabilities of the ids from `start` on."""
    import torch
    import transformers

    logits = model(torch.tensor([ids])).logits[0, start - 1 : -1] / (temperature or 1)
    if temperature and top_p < 1:
        logits = transformers.TopPLogitsWarper(top_p)(None, logits)
    return logits.log_softmax(-1)[range(len(logits)), ids[start:]].tolist()


async def connected(server, files):
    return await engine_opener(server.kind)(server, ModelSettings(name=MODEL), files)


@pytest.fixture
async def rig(server, codec_for, tmp_path):
    engine = await connected(server, read_model_files(MODEL))
    async with running(codec_for("smollm2"), tmp_path, engine) as rig:
        yield rig
    await engine.close()


async def sampled(engine, generation):
    async with aclosing(engine.generate(generation)) as stream:
        pieces = [tokens async for tokens in stream]
    return [i for p in pieces for i in p.ids], [value for p in pieces for value in p.logprobs], pieces[-1].finish


@pytest.mark.parametrize(("temperature", "top_p"), [(0, 1), (1, 1), (0.6, 0.9)])
async def test_turns_form_one_chain_with_the_models_own_log_probabilities(rig, model, temperature, top_p):
    history = []
    for turn, question in enumerate(["What is 2 + 2? Be brief.", "Repeat this: 你好世界 🦊", "Name a colour."]):
        history.append(user(question))
        choice = await rig.ask(history, stream=turn != 0, temperature=temperature, top_p=top_p, seed=1, max_tokens=24)
        history.append(assistant(choice.message.content))
    calls, [sample] = rig.trace().calls, samples(rig.trace())
    decode = rig.gateway.codec.tokenizer.decode
    assert [decode(call.sampled_ids) for call in calls] == [message["content"] for message in history[1::2]]
    assert any(call.finish_reason == "stop" and call.sampled_ids[-1] in rig.gateway.codec.stop_ids for call in calls)
    expected = [0, *reference(model, list(sample.input_ids), 1, temperature, top_p)]
    gaps = [abs(a - b) for a, b, trained in zip(sample.logprobs, expected, sample.loss_mask, strict=True) if trained]
    print(f"{len(gaps)} tokens, largest gap {max(gaps):.1e}")
    assert len(gaps) == sum(len(call.sampled_ids) for call in calls) and max(gaps) < TOLERANCE


@pytest.mark.parametrize(("temperature", "top_p"), [(0, 1), (0.6, 0.9), (1.1, 1)])
async def test_tokens_that_end_inside_a_character_keep_their_ids_and_log_probabilities(rig, model, temperature, top_p):
    prompt = rig.ids("Emoji: 🦊 🐼 🍕 🚀 🎉 🐙 🌵 🎈 🍩 🐝 🚲 🌙")
    ids, logprobs, _ = await sampled(rig.engine, Generation(prompt, 10, frozenset(), temperature, top_p, seed=3))
    assert sum("\ufffd" in rig.gateway.codec.tokenizer.decode([token]) for token in ids) >= 3 and min(logprobs) < -0.5
    expected = reference(model, prompt + ids, len(prompt), temperature, top_p)
    print(f"{len(ids)} tokens, largest gap {max(abs(a - b) for a, b in zip(logprobs, expected, strict=True)):.1e}")
    assert logprobs == pytest.approx(expected, abs=TOLERANCE)


@pytest.mark.parametrize(
    "options",
    [{"top_k": 5}, {"min_p": 0.2}, {"presence_penalty": 1.5, "frequency_penalty": 0.3, "top_k": 40}],
    ids=str,
)
async def test_adjustments_count_in_the_log_probabilities(rig, server, model, options):
    from references import reference_logprobs

    prompt = rig.ids("Emoji: 🦊 🐼 🍕 🚀 🎉 🐙 🌵 🎈 🍩 🐝 🚲 🌙 " * 2 + "More: 🦊")
    generation = Generation(prompt, 12, frozenset(), temperature=0.8, seed=3, **options)
    ids, logprobs, _ = await sampled(rig.engine, generation)
    assert any("\ufffd" in rig.gateway.codec.tokenizer.decode([token]) for token in ids)
    window = PENALTY_WINDOW if server.kind == "llamacpp" else None
    assert logprobs == pytest.approx(reference_logprobs(model, generation, ids, window), abs=TOLERANCE)


async def test_a_reply_ends_on_a_stop_id_that_the_server_does_not_know_or_at_the_end_of_the_window(rig):
    counting = Generation(rig.ids("1, 2, 3, 4,"), 20, frozenset(rig.ids("7")), temperature=0)
    ids, _, finish = await sampled(rig.engine, counting)
    assert (ids, finish) == (rig.ids(" 5, 6, 7"), "stop")
    assert WINDOW - 8 < rig.engine.context_window <= WINDOW
    prompt = (rig.ids(" one two") * WINDOW)[: rig.engine.context_window - 9]
    ids, _, finish = await sampled(rig.engine, Generation(prompt, 9, frozenset(), temperature=0))
    assert (len(ids), finish) == (9, "length")


async def test_a_seed_decides_the_reply(rig):
    story = Generation(rig.ids("Once upon a time"), 12, frozenset())
    first, again, other = [(await sampled(rig.engine, structs.replace(story, seed=seed)))[0] for seed in (5, 5, 2**40)]
    assert first == again != other


async def test_a_schema_holds_and_one_that_it_cannot_follow_is_the_requests_fault(rig):
    def held_to(schema):
        return {"response_format": {"type": "json_schema", "json_schema": {"name": "reply", "schema": schema}}}

    fields = {"animal": {"const": "🦊"}, "legs": {"enum": [2, 4]}}
    schema = {"type": "object", "properties": fields, "required": list(fields), "additionalProperties": False}
    choice = await rig.ask(
        [user("Describe a fox.")], stream=True, temperature=0.6, top_p=0.9, seed=1, **held_to(schema)
    )
    assert json.loads(choice.message.content) in [{"animal": "🦊", "legs": legs} for legs in (2, 4)]
    with pytest.raises(openai.BadRequestError, match="cannot follow"):
        await rig.ask([user("hi")], **held_to({"type": "animal"}))


async def test_llamacpp_refuses_another_vocabulary_and_adapters(server, rig, tmp_path):
    if server.kind != "llamacpp":
        pytest.skip("the others are known by their model's name, and take adapters")
    files = read_model_files(MODEL)
    tokenizer = json.loads(files.tokenizer)
    vocabulary = tokenizer["model"]["vocab"]
    tokens = sorted(vocabulary, key=vocabulary.get)
    vocabulary.update(zip(tokens[5000:5200], range(5199, 4999, -1), strict=True))
    with pytest.raises(EngineError, match="another vocabulary"):
        await connected(server, replace(files, tokenizer=json.dumps(tokenizer)))
    with pytest.raises(EngineError, match="cannot load an adapter"):
        await rig.engine.load_adapter(tmp_path, 1)


async def test_an_adapter_is_sampled_from_with_no_stale_cache(server, rig, model, tmp_path):
    if server.kind == "llamacpp":
        pytest.skip("it takes no adapters")
    import peft
    import torch

    prompt = rig.ids("Once upon a time, " * 30)  # several blocks of its prefix cache
    story = Generation(prompt, 6, frozenset(), seed=1)
    for version in (1, 2):
        torch.manual_seed(version)
        config = peft.LoraConfig(r=8, lora_alpha=2, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
        adapted = peft.get_peft_model(copy.deepcopy(model), config)
        adapted.save_pretrained(tmp_path / f"{version}")
        await rig.engine.load_adapter(tmp_path / f"{version}", version)
        ids, logprobs, _ = await sampled(rig.engine, story)
        own, base = (reference(weights, prompt + ids, len(prompt), 1, 1) for weights in (adapted, model))
        assert logprobs == pytest.approx(own, abs=TOLERANCE) and logprobs != pytest.approx(base, abs=TOLERANCE)
