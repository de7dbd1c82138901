"""What is trained is what was sampled: the real model, the openai SDK, the trace store and the trainer."""

import asyncio

import pytest
import torch

from rolltap.gateway.engines.embedded.engine import EmbeddedEngine
from rolltap.gateway.engines.embedded.models import load_model
from rolltap.orchestrator.config import load_config
from rolltap.traces.samples import samples
from rolltap.traces.store.reader import TraceReader
from rolltap.trainer.advantages import Batch, TrainingSample
from rolltap.trainer.backends.trl_trainer import EpisodeTrainer, load_policy
from scripted import MODEL, assistant, running, user

EPISODES, TURNS, TEMPERATURE = 50, 3, 0.9
OPENINGS = ["Name a fruit.", "Say hello in Japanese.", "Write one line of Python.", "Show an emoji.", "Count to two."]


class Watched(EmbeddedEngine):
    """Keeps its own record of each call, by seed."""

    async def generate(self, generation):
        self.seen[generation.seed] = (list(generation.prompt_ids), ids := [])
        async for tokens in super().generate(generation):
            ids += tokens.ids
            yield tokens


@pytest.mark.model
@pytest.mark.parametrize(("dtype", "limit"), [("float32", 0.001), ("bfloat16", 0.03)])
async def test_fifty_episodes_train_on_the_ids_and_probabilities_that_were_sampled(codec_for, tmp_path, dtype, limit):
    config = load_config("smoke", [f"model.dtype={dtype}", f"rollout.temperature={TEMPERATURE}"])
    policy = load_policy(config)
    for name, weight in policy.named_parameters():
        if "lora_B" in name:  # a new adapter changes nothing, so it would not show one that failed to load
            torch.nn.init.normal_(weight, std=0.003)
    policy.save_pretrained(tmp_path / "adapter")
    engine = Watched(load_model(MODEL, "auto", dtype), 2048)
    engine.seen = {}
    await engine.load_adapter(tmp_path / "adapter", 1)

    async def converse(rig, number):
        messages = [user(OPENINGS[number % len(OPENINGS)])]
        for turn in range(TURNS):
            options = {"seed": number * TURNS + turn, "temperature": TEMPERATURE, "max_tokens": 10}
            choice = await rig.ask(messages, f"e{number}", stream=number % 2 == 0, **options)
            messages += [assistant(choice.message.content), user("Another.")]

    async with running(codec := codec_for("smollm2"), tmp_path / "traces", engine) as rig:
        await asyncio.gather(*(converse(rig, number) for number in range(EPISODES)))
    await engine.close()

    rows, encoded_otherwise = [], 0
    for number, trace in enumerate(TraceReader(tmp_path / "traces").read([f"e{n}" for n in range(EPISODES)])):
        [sample] = samples(trace)
        mask = [0] * len(sample.input_ids)
        for prompt, sampled in (engine.seen[number * TURNS + turn] for turn in range(TURNS)):
            assert list(sample.input_ids[: len(prompt) + len(sampled)]) == prompt + sampled
            mask[len(prompt) : len(prompt) + len(sampled)] = [1] * len(sampled)
        assert list(sample.loss_mask) == mask
        text = codec.tokenizer.decode(sample.input_ids, skip_special_tokens=False)
        encoded_otherwise += tuple(codec.tokenizer.encode(text).ids) != sample.input_ids
        rows.append(TrainingSample(sample, 0.0))
    tokens = sum(sum(row.sample.loss_mask) for row in rows)
    gap = EpisodeTrainer(config, policy, tmp_path).accumulate(Batch([], rows, tokens, 0, 0)).logprob_gap
    print(f"{dtype}: gap {gap:.1e} over {tokens} tokens; {encoded_otherwise} episodes' text would encode to other ids")
    assert len(rows) == EPISODES
    assert gap < limit
