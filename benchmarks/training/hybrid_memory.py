"""The memory and time of an update on one long Qwen3.5 sample, on a CPU: cut into passes, and whole.

python benchmarks/training/hybrid_memory.py [TOKENS ...]

"Whole" is transformers' own layer, as it runs without flash-linear-attention. The random model has one linear-attention
layer with Qwen3.5-4B's heads, and all else is small. Both sides use gradient checkpointing. It needs Linux.
"""

import multiprocessing
import os
import random
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import psutil

from figures import row, table
from rolltap.orchestrator.config import load_config
from rolltap.traces.types import Sample
from rolltap.trainer.advantages import Batch, TrainingSample
from rolltap.trainer.backends.trl_trainer import EpisodeTrainer, load_policy
from shapes import QWEN3_5_4B, random_model, save_model

SHAPE = QWEN3_5_4B | {
    "num_hidden_layers": 2,
    "full_attention_interval": 2,
    "vocab_size": 512,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_attention_heads": 1,
    "num_key_value_heads": 1,
    "head_dim": 64,
}
MICRO_BATCH_TOKENS = 1024


def measure(folder: Path, tokens: int, packed: bool) -> tuple[float, float, float]:
    """Return the rise of the process's peak memory in GiB, the CPU's seconds, and the gradient's norm."""
    settings = [f"train.micro_batch_tokens={MICRO_BATCH_TOKENS}", "train.gradient_checkpointing=true"]
    config = load_config("smoke", [f"model.name={folder}", "model.device=cpu", *settings])
    trainer = EpisodeTrainer(config, load_policy(config), folder)
    trainer.packed = packed
    ids = tuple(random.Random(0).choices(range(3, 512), k=tokens))
    mask = tuple(position % 2 for position in range(tokens))
    batch = Batch([TrainingSample(Sample("e", ids, mask, ()), 1.0)], [], sum(mask), 1, 0)
    before = psutil.Process().memory_info().rss
    started = time.process_time()
    update = trainer.accumulate(batch)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    return (peak - before) / 2**30, time.process_time() - started, update.gradient_norm


def main() -> None:
    lengths = [int(argument) for argument in sys.argv[1:]] or [2000, 8000]
    os.environ["MALLOC_MMAP_THRESHOLD_"] = str(1 << 20)  # else glibc keeps freed tensors, and they count
    table("tokens", "sample", "GiB", "CPU seconds", "gradient's norm")
    with tempfile.TemporaryDirectory() as name:
        save_model(random_model(SHAPE, "cpu"), Path(name))
        for tokens in lengths:
            for packed in (False, True):
                # A process for each, since a peak never falls.
                with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                    gib, seconds, norm = process.submit(measure, Path(name), tokens, packed).result()
                row(f"{tokens:,}", "cut" if packed else "whole", gib, seconds, f"{norm:.6f}")


if __name__ == "__main__":
    main()
