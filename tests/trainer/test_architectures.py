"""Today's architectures, from a checkpoint through sampling and a training step to a merged model."""

import asyncio
import json

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from architectures import PACKED, UNPACKED
from hybrids import tiny_of_type
from rolltap.core.errors import RolltapError
from rolltap.gateway.engines.base import EngineError, Generation
from rolltap.gateway.engines.embedded.engine import EmbeddedEngine
from rolltap.gateway.engines.embedded.models import MULTIMODAL_TYPES, load_model, supports_tree_mask
from rolltap.orchestrator.config import load_config
from rolltap.orchestrator.machine.memory import Shape
from rolltap.traces.types import Sample
from rolltap.trainer.advantages import Batch, TrainingSample
from rolltap.trainer.backends.trl_trainer import EpisodeTrainer, load_policy
from rolltap.trainer.confession.adapter import require_plain, save_combined, with_head
from rolltap.trainer.export.merge import _merged
from trees import save_with_tokenizer

PROMPT = list(range(3, 15))
IDS_1T = torch.tensor([PROMPT])
VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
MULTIMODAL = {  # its text model, and its other parts
    "gemma3": ("gemma3_text", {"vision_config": VISION}),
    "gemma4": ("gemma4_text", {"vision_config": VISION}),
    "gemma4_unified": ("gemma4_unified_text", {}),
    "mistral3": ("ministral3", {"vision_config": VISION}),
}


def config_for(folder):
    settings = ["model.device=cpu", "rollout.temperature=1", "train.learning_rate=0.01", "train.lora_rank=2"]
    return load_config("smoke", [f"model.name={folder}", *settings])


def save_multimodal(tiny_model, model_type, folder):
    text_type, parts = MULTIMODAL[model_type]
    text = tiny_model(text_type, **PACKED[text_type], tie_word_embeddings=True).config.to_dict()
    config = transformers.AutoConfig.for_model(model_type, text_config=text, **parts)
    published = transformers.AutoModelForImageTextToText.from_config(config).eval()
    save_with_tokenizer(published, folder)
    return published


async def sampled_group(engine):
    async def sampled(seed):
        pieces = [piece async for piece in engine.generate(Generation(PROMPT, 8, frozenset(), seed=seed))]
        sample = Sample(
            episode_id=str(seed),
            input_ids=(*PROMPT, *(piece.ids[0] for piece in pieces)),
            loss_mask=(0,) * len(PROMPT) + (1,) * 8,
            logprobs=(0.0,) * len(PROMPT) + tuple(piece.logprobs[0] for piece in pieces),
        )
        return TrainingSample(sample, advantage=seed - 1.5)

    return Batch(await asyncio.gather(*map(sampled, range(4))), [], tokens=32, groups=1, tied_groups=0)


async def assert_trains_serves_and_merges(folder):
    config = config_for(folder)
    policy = load_policy(config)
    trainer = EpisodeTrainer(config, policy, folder)
    engine = EmbeddedEngine(load_model(str(folder), "cpu", "float32"), 64)
    for step in (1, 2):
        before = await sampled_group(engine)
        assert trainer.step(before).logprob_gap < 1e-4 < trainer.accumulate(before).logprob_gap
        policy.save_pretrained(folder / f"adapter-{step}")
        await engine.load_adapter(folder / f"adapter-{step}", step)
    assert trainer.accumulate(await sampled_group(engine)).logprob_gap < 1e-4

    merged, _ = _merged(config.model.model_copy(update={"adapter": folder / "adapter-2"}), PROMPT)
    merged.save_pretrained(folder / "merged")
    reloaded = transformers.AutoModelForCausalLM.from_pretrained(folder / "merged")
    torch.testing.assert_close(reloaded(IDS_1T).logits, policy(IDS_1T).logits, atol=1e-3, rtol=0)
    assert Shape.of(config.model).weights == 2 * reloaded.num_parameters()


@pytest.mark.parametrize("model_type", ["qwen3_5_moe_text", "qwen3_moe", "glm4_moe", "gpt_oss", "nemotron_h"])
async def test_a_step_s_adapter_is_served_and_merged(tiny_model, tmp_path, model_type):
    save_with_tokenizer(tiny_of_type(tiny_model, model_type, **(PACKED | UNPACKED)[model_type]), tmp_path)
    await assert_trains_serves_and_merges(tmp_path)


@pytest.mark.parametrize("model_type", MULTIMODAL_TYPES)
async def test_a_multimodal_checkpoint_is_trained_as_its_text_model(tiny_model, tmp_path, model_type):
    published = save_multimodal(tiny_model, model_type, tmp_path)
    model = load_model(str(tmp_path), "cpu", "float32")
    assert supports_tree_mask(model.config)
    torch.testing.assert_close(model(IDS_1T).logits, published(IDS_1T).logits, atol=1e-4, rtol=0)
    await assert_trains_serves_and_merges(tmp_path)


async def test_an_adapter_named_after_the_multimodal_model_is_refused(tiny_model, tmp_path):
    published = save_multimodal(tiny_model, "gemma3", tmp_path)
    adapter = tmp_path / "adapter"
    peft.get_peft_model(published, peft.LoraConfig(target_modules=["o_proj"])).save_pretrained(adapter)
    config = config_for(tmp_path)
    with pytest.raises(RolltapError, match="missing adapter keys"):
        load_policy(config, adapter)
    with pytest.raises(RolltapError, match="missing adapter keys"):
        _merged(config.model.model_copy(update={"adapter": adapter}), PROMPT)
    with pytest.raises(EngineError, match="missing adapter keys"):
        await EmbeddedEngine(load_model(str(tmp_path), "cpu", "float32"), 64).load_adapter(adapter, 1)


async def test_gpt_oss_is_trained_from_its_four_bit_checkpoint(tiny_model, tmp_path):
    save_with_tokenizer(tiny_model("gpt_oss", **PACKED["gpt_oss"]), tmp_path)
    weights = load_file(tmp_path / "model.safetensors")
    for name in [name for name in weights if name.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        experts, inputs, outputs = weights.pop(name).shape
        weights[f"{name}_blocks"] = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        weights[f"{name}_scales"] = torch.full((experts, outputs, inputs // 32), 123, dtype=torch.uint8)
    save_file(weights, tmp_path / "model.safetensors")
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"quantization_config": {"quant_method": "mxfp4"}}))
    await assert_trains_serves_and_merges(tmp_path)


@pytest.mark.parametrize("model_type", ["glm4_moe", "gemma4_text", "mixtral"])
def test_routers_and_routed_experts_stay_frozen_under_the_policy_and_its_head(tiny_model, tmp_path, model_type):
    save_with_tokenizer(tiny_model(model_type, **PACKED[model_type]), tmp_path)
    policy = load_policy(config_for(tmp_path))
    head, factors = with_head(policy, rank=2, layers=1)
    save_combined(head, factors, tmp_path / "head")
    served = peft.PeftModel.from_pretrained(load_model(str(tmp_path), "cpu", "float32"), tmp_path / "head")
    adapted = {name.partition(".lora_")[0] for name, _ in served.named_parameters() if ".lora_" in name}
    assert adapted == set(factors)
    assert not any({"experts", "gate", "router"} & set(name.split(".")) for name in adapted)


async def test_a_user_s_adapter_on_routed_experts_is_trained_and_takes_no_head(tiny_model, tmp_path):
    model = tiny_model("qwen3_moe", **PACKED["qwen3_moe"])
    save_with_tokenizer(model, tmp_path)
    lora = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False, task_type="CAUSAL_LM")
    peft.get_peft_model(model, lora).save_pretrained(tmp_path / "adapter")
    config = config_for(tmp_path)
    policy = load_policy(config, tmp_path / "adapter")
    engine = EmbeddedEngine(load_model(str(tmp_path), "cpu", "float32"), 64)
    for version in (1, 2):
        await engine.load_adapter(tmp_path / "adapter", version)
    assert EpisodeTrainer(config, policy, tmp_path).accumulate(await sampled_group(engine)).logprob_gap < 1e-4
    assert policy.get_decoder().layers[0].mlp.experts.lora_B["default"].weight.grad.norm() > 0
    with pytest.raises(RolltapError, match="routed experts"):
        require_plain(policy)
