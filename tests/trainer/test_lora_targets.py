"""A new adapter, and the head over it, fit the engine."""

import json

import pytest
from safetensors.torch import load_file

from rolltap.gateway.engines.base import EngineError
from rolltap.orchestrator.config import load_config
from rolltap.trainer.backends.trl_trainer import load_policy
from rolltap.trainer.confession.adapter import save_combined, with_head
from stand_ins import behind

USUAL = {"q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj", "out_proj"}
INPUT_PROJECTIONS = {"in_proj_qkv", "in_proj_z", "in_proj_a", "in_proj_b"}


def layers(adapter):
    named = json.loads((adapter / "adapter_config.json").read_text())["target_modules"]
    held = {name.split(".")[-3] for name in load_file(adapter / "adapter_model.safetensors")}
    assert {name.rpartition(".")[2] for name in named} == held
    return held


async def test_qwen3_5_gets_every_layer_on_vllm_and_those_that_sglang_takes_on_sglang(tiny_model, codec_for, tmp_path):
    sizes = {"linear_key_head_dim": 8, "linear_value_head_dim": 8, "linear_num_key_heads": 2}
    sizes |= {"linear_num_value_heads": 2, "layer_types": ["linear_attention", "full_attention"]}
    tiny_model("qwen3_5_text", **sizes).save_pretrained(tmp_path / "model")
    for kind, expected in [("vllm", USUAL | INPUT_PROJECTIONS), ("sglang", USUAL)]:
        config = load_config("smoke", [f"model.name={tmp_path / 'model'}", "model.device=cpu", f"engine.kind={kind}"])
        policy = load_policy(config)
        policy.save_pretrained(tmp_path / kind)
        save_combined(*with_head(policy, rank=2, layers=None, engine_kind=kind), tmp_path / f"{kind}-head")
        assert layers(tmp_path / kind) == layers(tmp_path / f"{kind}-head") == expected

    async with behind("sglang", codec_for("smollm2"), tmp_path / "traces") as (rig, _):
        await rig.engine.load_adapter(tmp_path / "sglang", 1)
        await rig.engine.load_adapter(tmp_path / "sglang-head", 1)
        with pytest.raises(EngineError, match="in_proj_z"):
            await rig.engine.load_adapter(tmp_path / "vllm", 2)
