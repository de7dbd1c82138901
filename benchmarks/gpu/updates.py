"""One side's GRPO update of one random model, on short and on long episodes.

rolltap has the settings that `make train` would choose, which leave room for an engine. Stock TRL has the same weights
and tokens, an episode a row with no padding, and the fastest of its settings that fit the whole card. rolltap's side
runs first, and leaves its gradient for the other to compare.
"""

import gc
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import linear_attention
import peft
import torch
import transformers
from card import GIB, peak_gib, reset_peak_memory, share_of_peak
from models import SHAPES, causal_pairs, config_for, forward_flops
from runner import add_row, read_tables, shared_folder

from rolltap.core.errors import RolltapError
from rolltap.orchestrator.machine.memory import Shape, sized_for_card, update_bytes
from rolltap.trainer.advantages import Batch, TrainingSample
from rolltap.trainer.backends.trl_trainer import EpisodeTrainer, load_policy
from update import PROMPTS, REPLY, RESULT, group, stock_passes, stock_trainer, timed

# Between the two sides' gradients, relative to their length. Unrelated gradients are 1.4 apart. Rounding makes this
# loose in bfloat16, so tests/trainer/test_gpu.py holds the card to float32's bound too.
MAX_DISTANCE = {torch.float32: 1e-3, torch.bfloat16: 0.3}
RETRY_SECONDS = 5  # stock TRL's update is tried without cuDNN too if it is this quick, since only then do plans count


@dataclass(frozen=True)
class Workload:
    tokens: int  # in an episode, on average
    prompt: int  # of those, shared by the group
    episodes: int

    def samples(self, vocabulary: int) -> list[TrainingSample]:
        turns = round((self.tokens - self.prompt) / (sum(REPLY) / 2 + sum(RESULT) / 2))
        return [episode.sample(episode.replies) for episode in group(self.prompt, vocabulary, turns, self.episodes)]

    def warm_up(self, vocabulary: int) -> list[TrainingSample]:
        """Give a pair of episodes that are nearly as long. Their lengths differ, as those of two steps do."""
        return Workload(self.tokens - 100, self.prompt - 1, episodes=2).samples(vocabulary)


WORKLOADS = {
    "cuda": [
        Workload(tokens=4_000, prompt=PROMPTS["mini-swe-agent"], episodes=8),
        Workload(tokens=10_000, prompt=PROMPTS["Codex"], episodes=8),  # that of `make bench-training`
        Workload(tokens=32_000, prompt=PROMPTS["Codex"], episodes=4),  # eight would take a minute for each side
    ],
    "cpu": [Workload(tokens=300, prompt=100, episodes=4), Workload(tokens=900, prompt=300, episodes=2)],
}


@dataclass(frozen=True)
class Measured:
    settings: str
    seconds: float
    peak_gib: float
    gradient: torch.Tensor


def measure(model: Any, passes: Callable[[Batch], object], samples: list[TrainingSample], settings: str) -> Measured:
    device = model.device.type
    reset_peak_memory(device)
    seconds, gradient = timed(model, passes, samples)
    return Measured(settings, seconds, peak_gib(device), gradient.float().cpu())


def figures(shape: dict[str, Any], samples: list[TrainingSample], shared: int, measured: Measured) -> dict[str, Any]:
    """Give a row's figures for a side that computes the first `shared` tokens only once.

    The share of the peak counts the forward and backward passes, and not what checkpointing computes again.
    """
    lengths = [len(weighted.sample.input_ids) for weighted in samples]
    repeats = len(samples) - 1
    tokens = sum(lengths) - repeats * shared
    pairs = sum(map(causal_pairs, lengths)) - repeats * causal_pairs(shared)
    scored = sum(sum(weighted.sample.loss_mask) for weighted in samples)
    linear, attention = forward_flops(shape, tokens, scored, pairs)
    flops = 2 * linear + 3 * attention  # frozen weights take no gradient of their own
    return {
        "settings": measured.settings,
        "tokens computed": tokens,
        "seconds": measured.seconds,
        "share of peak": share_of_peak(flops, measured.seconds),
        "peak GiB": measured.peak_gib,
    }


def by_rolltap(device: str, model: str) -> None:
    shape = SHAPES[device][model]
    for index, workload in enumerate(WORKLOADS[device]):
        samples = workload.samples(shape["vocab_size"])
        longest = max(len(weighted.sample.input_ids) for weighted in samples)
        config = config_for(device, model, f"model.context_window={longest}")
        try:
            config = sized_for_card(config, say=print)
        except RolltapError:
            if index == 0:
                raise
            add_row("Update", _label(model, workload, "rolltap") | {"settings": "too long for this card, by estimate"})
            continue
        trainer = EpisodeTrainer(config, load_policy(config), shared_folder())
        if index == 0:
            timed(trainer.model, trainer.accumulate, workload.warm_up(shape["vocab_size"]))
        settings = f"passes of {config.train.micro_batch_tokens:,}"
        if config.train.gradient_checkpointing:
            settings += ", checkpointing"
        measured = measure(trainer.model, trainer.accumulate, samples, settings)
        shared = workload.prompt if trainer.packed else 0
        row = _label(model, workload, "rolltap") | figures(shape, samples, shared, measured)
        add_row("Update", row | {"estimated GiB": update_bytes(Shape.of(config.model), config.train, longest) / GIB})
        if not 0 < measured.gradient.norm() < torch.inf:
            sys.exit(f"at {workload.tokens:,} tokens, the gradient's norm is {measured.gradient.norm()}")
        torch.save((measured.seconds, measured.gradient), _our_result(model, workload))
        del trainer
        _free_memory()


def by_trl(device: str, model: str) -> None:
    shape = SHAPES[device][model]
    config = config_for(device, model, "train.gradient_checkpointing=false")
    dtype = torch.bfloat16 if device == "cuda" else torch.float32
    uses = {row["for"]: row["runs in"] for row in read_tables(shared_folder()).get(linear_attention.TABLE, [])}
    if uses.get("update") != linear_attention.KERNELS:
        sys.modules["fla"] = None  # transformers takes them whenever they import, even where they then raise
    # Not by rolltap's loader, which chooses kernels.
    base = transformers.AutoModelForCausalLM.from_pretrained(config.model.name, dtype=dtype, use_kernels=False)
    policy = peft.PeftModel.from_pretrained(base.to(device), str(config.model.adapter), is_trainable=True)
    passes = partial(stock_passes, stock_trainer(config, policy, shared_folder()))

    for index, workload in enumerate(WORKLOADS[device]):
        samples = workload.samples(shape["vocab_size"])
        warm_up = workload.warm_up(shape["vocab_size"]) if index == 0 else None
        best = min(_stock_trials(policy, passes, samples, warm_up), key=lambda trial: trial.seconds, default=None)
        row = _label(model, workload, "stock TRL")
        if best is None:
            add_row("Update", row | {"settings": "out of memory, even with checkpointing"})
            continue
        row |= figures(shape, samples, 0, best)
        if not _our_result(model, workload).exists():  # rolltap's part has said why
            add_row("Update", row)
            continue
        seconds, gradient = torch.load(_our_result(model, workload))
        distance = float((best.gradient - gradient).norm() / best.gradient.norm())
        add_row("Update", row | {"time over rolltap's": best.seconds / seconds, "gradients' distance": distance})
        if not distance < MAX_DISTANCE[dtype]:
            sys.exit(f"at {workload.tokens:,} tokens, rolltap's gradient is {distance:.2g} from stock TRL's")


def _stock_trials(
    policy: Any, passes: Callable[[Batch], object], samples: list[TrainingSample], warm_up: list[TrainingSample] | None
) -> Iterator[Measured]:
    """Measure with checkpointing only if the card is too small without. Once it is on, it stays on."""
    for settings in ("no checkpointing", "checkpointing"):
        if settings == "checkpointing":
            policy.activation_checkpointing_enable()
        elif policy.is_activation_checkpointing:
            continue
        with suppress(torch.OutOfMemoryError):
            torch.backends.cuda.enable_cudnn_sdp(True)  # torch's default
            if warm_up:
                timed(policy, passes, warm_up)
            measured = measure(policy, passes, samples, settings)
            yield measured
            if policy.device.type == "cuda" and measured.seconds < RETRY_SECONDS:
                torch.backends.cuda.enable_cudnn_sdp(False)
                yield measure(policy, passes, samples, f"{settings}, no cuDNN attention")
            return
        policy.zero_grad()
        _free_memory()


def _label(model: str, workload: Workload, trainer: str) -> dict[str, str]:
    episodes = f"{workload.episodes} of {workload.tokens:,} tokens, {workload.prompt:,} shared"
    return {"shape": model, "episodes": episodes, "trainer": trainer}


def _our_result(model: str, workload: Workload) -> Path:
    return shared_folder() / model / f"update-{workload.tokens}.pt"


def _free_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()


if __name__ == "__main__":
    device, model, side = sys.argv[1:]
    {"rolltap": by_rolltap, "trl": by_trl}[side](device, model)
