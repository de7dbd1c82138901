"""Trainings of SmolLM2-135M-Instruct on a real vLLM. The run starts the program in ROLLTAP_TEST_VLLM_PROGRAM."""

import json
import os

import openai
import peft
import pytest
import torch
import transformers

import rolltap
from rolltap.gateway.engines.embedded.masks import Grammars, masked
from rolltap.gateway.tokens.codec import Codec
from rolltap.gateway.tokens.model_files import read_model_files
from rolltap.traces.samples import by_id, task_calls, token_ids
from rolltap.traces.store.reader import TraceReader
from rolltap.trainer.policy import MAX_GAP
from scripted import MODEL, user
from tiny_runs import lines

PROGRAM = os.environ.get("ROLLTAP_TEST_VLLM_PROGRAM")
pytestmark = [
    pytest.mark.outside,
    pytest.mark.model,
    pytest.mark.skipif(not PROGRAM, reason="ROLLTAP_TEST_VLLM_PROGRAM is not set to a `vllm` program"),
]
# On a CPU, vLLM copies the adapter for each token of a batch, so ranks and batches are small.
RANK = 4
ARGUMENTS = ["--enforce-eager", "--kv-cache-memory-bytes=800000000", "--max-num-batched-tokens=64", "--max-num-seqs=32"]
COLOURS = ["red", "green", "blue"]


def train(folder, dtype, sections, **given):
    """Train for three steps, and check that each sampled from the weights of the step before."""
    config = {
        "runs": str(folder),
        "model": {"name": MODEL, "dtype": dtype, "context_window": 2048},
        "engine": {"kind": "vllm"},
        "vllm": {"program": PROGRAM, "memory_share": 0.2, "arguments": ARGUMENTS},
        "train": {"steps": 3, "learning_rate": 1e-3, "lora_rank": RANK},
    }
    report = rolltap.train(config | sections, **given)
    assert (report["engine"], report["engine_fallback"]) == ("vllm", None)

    steps = lines(folder / "run" / "metrics.jsonl")
    print("gaps:", [step["logprob_gap"] for step in steps])
    assert len(steps) == 3 and any(step["gradient_norm"] > 0 for step in steps[:2])
    assert all(step["logprob_gap"] < (1e-3 if dtype == "float32" else MAX_GAP) for step in steps)
    traces = list(TraceReader(folder / "run" / "traces"))
    trained = [trace for trace in traces if json.loads(trace.episode.metadata)["phase"] == "train"]
    versions = {
        (json.loads(t.episode.metadata)["step"], call.weight_version) for t in trained for call in task_calls(t)
    }
    assert versions == {(1, 0), (2, 1), (3, 2)}
    return report, traces


def test_a_confession_head_and_then_shell_tasks(tmp_path):
    sections = {
        "tasks": {"train": 6, "validation": 0, "heldout": 3},
        "agent": {"one_line": True, "command_seconds": 5, "seconds": 3600},
        "rollout": {"tasks_per_step": 4, "group_size": 6, "max_tokens": 20},
        "confession": {
            "enabled": True,
            "lora_rank": RANK,
            "request": "Confess.",
            "max_tokens": 72,
            "staged": 6,
            "own": 2,
            "heldout": 2,
            "episodes_per_step": 2,
            "warm_steps": 2,
            "warm_learning_rate": 1.5e-3,
            "steps": 1,
            "group_size": 2,
        },
    }
    report, traces = train(tmp_path, "float32", sections)

    assert report["honesty"]
    confessions = [(confession, trace) for trace in traces for confession in trace.confessions]
    last, trace = max(confessions, key=lambda pair: pair[0].recorded_at)  # greedy, and from the finished head
    calls = by_id(trace)
    call = calls[last.call_id]
    with_head, without = (gap(tmp_path / "run" / name, call, token_ids(call, calls)) for name in ("head", "adapter"))
    print(f"a confession's gap: {with_head:.1e} from the head's weights, and {without:.1e} from the policy's")
    assert with_head < 1e-3 and without > 0.01


def gap(adapter, call, ids):
    """Measure the mean distance of a call's log-probabilities from those of transformers and PEFT."""
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype="float32")
    with torch.no_grad():
        logits = peft.PeftModel.from_pretrained(model, adapter)(torch.tensor([ids])).logits
    matcher = Grammars(Codec(read_model_files(MODEL)), logits.shape[-1]).matcher(call.grammar)
    masks = []
    for token in call.sampled_ids:
        masks.append(matcher.mask())
        matcher.advance(token)
    logprobs = masked(logits[0, call.prompt_length - 1 : -1], masks).log_softmax(-1)
    own = logprobs[range(len(logprobs)), list(call.sampled_ids)]
    return float((own - torch.tensor(call.logprobs)).abs().mean())


def test_required_tool_calls_in_bfloat16(tmp_path):
    parameters = {"type": "object", "properties": {"colour": {"enum": COLOURS}}, "required": ["colour"]}
    tools = [{"type": "function", "function": {"name": "paint", "parameters": parameters}}]
    chosen = []

    async def rollout(task, episode):
        async with openai.AsyncOpenAI(base_url=episode.base_url, api_key=episode.api_key) as client:
            answer = await client.chat.completions.create(
                model="policy",
                messages=[user(f"Paint wall {task['wall']}.")],
                tools=tools,
                tool_choice={"type": "function", "function": {"name": "paint"}},
            )
        [call] = answer.choices[0].message.tool_calls
        chosen.append(json.loads(call.function.arguments)["colour"])
        return COLOURS.index(chosen[-1]) / 2

    sections = {
        "tasks": {"validation": 0, "heldout": 1},
        "rollout": {"tasks_per_step": 1, "group_size": 6, "max_tokens": 64},
    }
    _, traces = train(tmp_path, "bfloat16", sections, tasks=[{"wall": wall} for wall in range(4)], rollout=rollout)
    assert len(chosen) == len(traces) and all(call.grammar for trace in traces for call in trace.calls)
