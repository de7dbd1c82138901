"""All that we send to vLLM passes its own parsers, at the version that a run installs."""

import json
import os
import subprocess
import sys
from pathlib import Path

import msgspec
import pytest

from rolltap.gateway.engines.remote.connection import Link
from rolltap.gateway.engines.remote.json_ids import encode_json
from rolltap.gateway.settings import ModelSettings
from rolltap.orchestrator.config import load_config
from rolltap.orchestrator.vllm_install import VERSION
from rolltap.orchestrator.vllm_server import ENVIRONMENT, LORA_RANKS, Adapters, VllmSettings, arguments
from scripted import MODEL, user
from stand_ins import behind

ROOT = Path(__file__).parents[2]
VLLM = Path(os.environ.get("ROLLTAP_TEST_VLLM_PACKAGE") or ROOT / "build" / "vllm")
COATS = {"type": "object", "properties": {"coats": {"type": "integer", "minimum": 1}}, "required": ["coats"]}
TOOLS = [{"type": "function", "function": {"name": "paint", "parameters": COATS}}]
CALLS = [
    {},
    {"temperature": 0},
    {"temperature": 2, "top_p": 0.5, "seed": 2**63 - 1},
    {"top_p": 0, "max_tokens": 1},
    {"tools": TOOLS, "tool_choice": "required"},
    {"response_format": {"type": "json_schema", "json_schema": {"name": "reply", "schema": COATS}}},
    {"response_format": {"type": "json_object"}},
]


def command_lines():
    lines = []
    for path in sorted((ROOT / "configs").glob("gpu*.toml")):
        config = load_config(str(path), ["model.device=cpu"])
        adapters = Adapters(config.train.lora_rank, config.head_rank, config.train.staleness)
        lines.append(arguments(config.vllm, config.model, adapters, port=8001))
    for rank, dtype in zip(LORA_RANKS, ["auto", "float32", "bfloat16"] * len(LORA_RANKS), strict=False):
        model = ModelSettings(name=MODEL, dtype=dtype)
        lines.append(arguments(VllmSettings(), model, Adapters(rank, head_rank=0, older=16), port=8001))
    return lines


async def request_bodies(codec_for, folder, monkeypatch):
    sent = []
    request = Link.request

    def recording(link, path, body=None):
        if body is not None:
            sent.append((path, msgspec.json.decode(encode_json(body))))
        return request(link, path, body)

    monkeypatch.setattr(Link, "request", recording)
    for template in ("smollm2", "qwen2_5", "qwen3_6", "llama3_1"):  # each has its own grammar for a tool call
        async with behind("vllm", codec_for(template), folder / template) as (rig, _):
            for stream in (False, True):
                for number, options in enumerate(CALLS):
                    await rig.ask([user("hi")], f"{stream}-{number}", stream=stream, **options)
                await rig.engine.load_adapter(folder, version=1)
    return sent


@pytest.mark.skipif(not VLLM.exists(), reason="`make build/vllm` fetches vLLM's parsers")
async def test_flags_variables_and_bodies_pass_vllms_own_parsers(codec_for, tmp_path, monkeypatch):
    lines = command_lines()
    bodies = await request_bodies(codec_for, tmp_path, monkeypatch)
    assert {route for route, _ in bodies} == {"/v1/completions", "/v1/load_lora_adapter", "/v1/unload_lora_adapter"}
    assert any(body.get("structured_outputs") for _, body in bodies)
    variables = [name for name in ENVIRONMENT if name.startswith("VLLM_")]
    ours = [("env", variables), *(("", line) for line in lines), *bodies]

    route, body = bodies[0]
    spoiled = [  # so that the check is known to be able to fail
        ("env", ["VLLM_ALLOW_LORA"]),
        ("", [*lines[0], "--max-lora-rank", "24"]),
        ("", [*lines[0], "--guided-decoding-backend", "guidance"]),
        (route, body | {"return_ids": True}),
        (route, body | {"top_p": 0}),
        (route, body | {"top_k": None}),
        (route, body | {"structured_outputs": {"grammar": "start: missing"}}),
    ]
    answer = tmp_path / "answer.json"
    parsing = subprocess.run(
        [sys.executable, ROOT / "tests/support/vllm_parsers.py", answer],
        input=json.dumps(ours + spoiled),
        env=os.environ | ENVIRONMENT | {"PYTHONPATH": str(VLLM), "VLLM_TARGET_DEVICE": "cpu", "HOME": str(tmp_path)},
        capture_output=True,
        text=True,
        check=False,
    )
    assert parsing.returncode == 0, parsing.stderr
    found = json.loads(answer.read_text())
    assert found["version"] == VERSION
    assert [(sent, fault) for sent, fault in zip(ours, found["faults"], strict=False) if fault] == []
    assert all(found["faults"][len(ours) :])
