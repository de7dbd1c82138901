"""The embedded engine samples groups of replies from a random model and its adapter, and the trainer rescores them."""

import asyncio
import gc
import random
import sys
import time
from dataclasses import dataclass

import torch
from card import peak_gib, share_of_peak
from models import SHAPES, causal_pairs, config_for, forward_flops
from runner import add_row, shared_folder

from rolltap.gateway.engines.base import Engine, Generation
from rolltap.gateway.engines.registry import engine_opener
from rolltap.gateway.tokens.model_files import read_model_files
from rolltap.orchestrator.config import Config
from rolltap.traces.types import Sample
from rolltap.trainer.advantages import Batch, TrainingSample
from rolltap.trainer.backends.trl_trainer import EpisodeTrainer, load_policy
from rolltap.trainer.policy import MAX_GAP
from update import GROUP, PROMPTS


@dataclass(frozen=True)
class Workload:
    groups: int
    prompt: int  # tokens, which a group's calls share
    reply: int


WORKLOADS = {"cuda": Workload(4, PROMPTS["mini-swe-agent"], 64), "cpu": Workload(2, 100, 8)}


async def call(engine: Engine, prompt: list[int], generation: Generation) -> Sample:
    pieces = [piece async for piece in engine.generate(generation)]
    ids = [token for piece in pieces for token in piece.ids]
    logprobs = [logprob for piece in pieces for logprob in piece.logprobs]
    unsampled = (0,) * len(prompt)
    return Sample("e", (*prompt, *ids), unsampled + (1,) * len(ids), (*unsampled, *logprobs))


async def sample(config: Config, workload: Workload, vocabulary: int) -> tuple[list[Sample], float]:
    """Return the calls' samples, and the seconds that they took together."""
    assert config.model.adapter
    engine = await engine_opener("embedded")(config.engine, config.model, read_model_files(config.model.name))
    await engine.load_adapter(config.model.adapter, 1)
    rng = random.Random(0)

    async def groups(count: int, reply: int) -> list[Sample]:
        calls = []
        for _ in range(count):
            prompt = rng.choices(range(3, vocabulary), k=workload.prompt)
            for seed in range(GROUP):
                generation = Generation(prompt, reply, frozenset(), config.rollout.temperature, seed=seed)
                calls.append(call(engine, prompt, generation))
        return await asyncio.gather(*calls)

    try:
        await groups(1, reply=2)  # warms the kernels
        started = time.perf_counter()
        samples = await groups(workload.groups, workload.reply)
        return samples, time.perf_counter() - started
    finally:
        await engine.close()


def main(device: str, model: str) -> None:
    shape, workload, config = SHAPES[device][model], WORKLOADS[device], config_for(device, model)
    samples, seconds = asyncio.run(sample(config, workload, shape["vocab_size"]))
    sampled = len(samples) * workload.reply
    pairs = sum(causal_pairs(len(own.input_ids)) for own in samples)
    pairs -= (len(samples) - workload.groups) * causal_pairs(workload.prompt)
    flops = sum(forward_flops(shape, workload.groups * workload.prompt + sampled, sampled, pairs))
    row = {
        "shape": model,
        "calls": f"{len(samples)} of {workload.reply} tokens, after {workload.groups} prompts of {workload.prompt:,}",
        "seconds": seconds,
        "sampled tokens a second": sampled / seconds,
        "share of peak": share_of_peak(flops, seconds),
        "peak GiB": peak_gib(device),
    }
    gc.collect()
    torch.cuda.empty_cache()

    gap = None
    try:
        trainer = EpisodeTrainer(config, load_policy(config), shared_folder())
        rescored = [TrainingSample(own, advantage=0.0) for own in samples[:: GROUP // 2]]  # two of each group
        batch = Batch(trained=[], metrics_only=rescored, tokens=sampled, groups=workload.groups, tied_groups=0)
        gap = trainer.accumulate(batch).logprob_gap
    finally:
        add_row("Sampling", row | {"log-probability gap": gap})
    if gap is None or not gap < MAX_GAP:
        sys.exit(f"the engine's log-probabilities are {gap} from the trainer's, and a run allows {MAX_GAP}")


if __name__ == "__main__":
    main(*sys.argv[1:])
