"""One update of the real SmolLM2-135M, with the default training's settings, beside the machine's arithmetic limit.

python benchmarks/training/update_limit.py [--prompt TOKENS]

The episodes are update.py's. Only the distinct tokens count, and nothing that is computed twice.
"""

import argparse
import os
import resource
import tempfile
from pathlib import Path

os.environ.setdefault("GOMP_SPINCOUNT", "10000")  # as the command line does

from figures import record, row, table
from limits import Work, measure_limits
from rolltap.core.garbage import keeping_freed_memory
from rolltap.orchestrator.config import load_config
from rolltap.trainer.backends.trl_trainer import EpisodeTrainer, load_policy
from shapes import SMOLLM2_135M
from update import PROMPTS, TURNS, group, timed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--prompt", type=int, default=min(PROMPTS.values()))
    parser.add_argument("--turns", type=int, default=TURNS)
    options = parser.parse_args()
    limits = measure_limits()
    config = load_config("cpu", [])
    with tempfile.TemporaryDirectory() as folder:
        trainer = EpisodeTrainer(config, load_policy(config), Path(folder))

    def update(prompt: int, turns: int) -> tuple[float, int, float]:
        """Returns its seconds, distinct tokens and FLOP."""
        episodes = group(prompt, SMOLLM2_135M["vocab_size"], turns)
        seconds, _ = timed(trainer.model, trainer.accumulate, [episode.sample(episode.replies) for episode in episodes])
        positions = [
            *range(prompt),
            *(at for episode in episodes for at in range(prompt, episode.replies[-1].stop - 1)),
        ]
        flops = Work.of(SMOLLM2_135M).update_flops(
            tokens=len(positions),
            pairs=sum(position + 1 for position in positions),
            trained_tokens=sum(len(reply) for episode in episodes for reply in episode.replies),
            rank=config.train.lora_rank,
        )
        return seconds, len(positions), flops

    with keeping_freed_memory():  # as a training does
        update(options.prompt, turns=2)  # warms the kernels and the allocator
        seconds, tokens, flops = update(options.prompt, options.turns)
    share = flops / seconds / limits.flops
    print(f"this machine: {limits}")
    table("shared prompt", "distinct tokens", "seconds", "GFLOP/s", "of the limit", "peak GiB")
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    row(options.prompt, tokens, seconds, flops / seconds / 1e9, f"{share:.0%}", peak)
    record({"update_of_arithmetic_limit": share})


if __name__ == "__main__":
    main()
