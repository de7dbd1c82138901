"""One GRPO update, beside stock TRL's on the same tokens. The model is random, so nothing is downloaded.

python benchmarks/training/update.py [--device cuda] [--layers N]

Every side has the same weights, precision, checkpointing, threads and matrix kernels (rolltap's, which on some CPUs are
faster than stock TRL's own). An update is the forward and backward passes, the clipping and the optimiser's step.
"""

import argparse
import copy
import random
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import datasets
import torch
import transformers
from trl import GRPOConfig, GRPOTrainer

from figures import record, row, table
from rolltap.orchestrator.config import Config, load_config
from rolltap.traces.types import Sample
from rolltap.trainer.advantages import Batch, TrainingSample, advantages
from rolltap.trainer.backends.trl_trainer import EpisodeTrainer, load_policy
from shapes import QWEN3_4B, SMOLLM2_135M, random_model, save_model

GROUP, TURNS = 8, 16
REPLY, RESULT = (20, 60), (30, 90)  # tokens in a turn: the model's, and the tool's
# First prompts, in tokens: the shortest of seven real agents', and the median.
PROMPTS = {"mini-swe-agent": 1014, "Codex": 8399}


class Shape(NamedTuple):
    config: str  # the shipped one whose [train] is used
    layers: int  # the default. The vocabulary shrinks with them, so that each cost keeps its share
    full: dict[str, Any]


SHAPES = {"cpu": Shape("cpu", 3, SMOLLM2_135M), "cuda": Shape("gpu", 36, QWEN3_4B)}


class Episode(NamedTuple):
    ids: list[int]
    replies: list[range]
    advantage: float

    def sample(self, replies: list[range]) -> TrainingSample:
        sampled = {position for reply in replies for position in reply}
        mask = tuple(int(position in sampled) for position in range(replies[-1].stop))
        return TrainingSample(Sample("e", tuple(self.ids[: len(mask)]), mask, ()), self.advantage)


def group(prompt: int, vocabulary: int, turns: int = TURNS, size: int = GROUP) -> list[Episode]:
    """Its episodes share the prompt, and nothing after it."""
    rng, episodes = random.Random(0), []
    shared = rng.choices(range(3, vocabulary), k=prompt)
    for advantage in advantages([member % 2 for member in range(size)]):
        ids, replies = [*shared], []
        for _ in range(turns):
            replies.append(range(len(ids), len(ids) + rng.randint(*REPLY)))
            ids += rng.choices(range(3, vocabulary), k=len(replies[-1]) + rng.randint(*RESULT))
        episodes.append(Episode(ids, replies, advantage))
    return episodes


def stock_trainer(config: Config, policy: Any, folder: Path) -> Any:
    checkpointing = config.train.gradient_checkpointing
    options = {"loss_type": "dapo", "beta": 0, "temperature": config.rollout.temperature, "bf16": False}
    options |= {"use_cpu": policy.device.type == "cpu", "activation_checkpointing": checkpointing, "report_to": "none"}
    trainer = GRPOTrainer(
        policy,
        reward_funcs=lambda **_: None,
        args=GRPOConfig(str(folder), **options),
        train_dataset=datasets.Dataset.from_dict({"prompt": [""]}),
        processing_class=transformers.AutoTokenizer.from_pretrained(config.model.name),
    )
    if checkpointing:
        policy.activation_checkpointing_enable()
    trainer.current_gradient_accumulation_steps = 1
    return trainer


def stock_passes(trainer: Any, batch: Batch) -> None:
    """A sample at a time, so that it pays for no padding. Each is over a thousand tokens."""
    device = trainer.model.train().device
    for weighted in batch.trained:
        ids, mask = (
            torch.tensor([part], device=device) for part in (weighted.sample.input_ids, weighted.sample.loss_mask)
        )
        start = weighted.sample.loss_mask.index(1)
        inputs = {"prompt_ids": ids[:, :start], "completion_ids": ids[:, start:], "tool_mask": mask[:, start:]}
        inputs |= {f"{part}_mask": torch.ones_like(inputs[f"{part}_ids"]) for part in ("prompt", "completion")}
        inputs["advantages"] = torch.tensor([weighted.advantage], device=device)
        inputs["num_items_in_batch"] = torch.tensor(float(batch.tokens), device=device)
        # TRL's default, bf16=True, has its loop do this. Without it, PEFT would multiply in float32.
        with torch.autocast("cuda", torch.bfloat16, enabled=device.type == "cuda"):
            loss = trainer.compute_loss(trainer.model, inputs)
        loss.backward()


def timed(model: Any, passes: Callable[[Batch], object], samples: list[TrainingSample]) -> tuple[float, torch.Tensor]:
    """Seconds, and the gradient. The weights are put back."""
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    before, optimiser = copy.deepcopy(weights), torch.optim.AdamW(weights, fused=True)
    batch = Batch(samples, [], sum(sum(weighted.sample.loss_mask) for weighted in samples), 1, 0)
    weights[-1].sum().item()  # waits for a GPU
    started = time.perf_counter()
    passes(batch)
    gradient = torch.cat([weight.grad.flatten() for weight in weights])
    torch.nn.utils.clip_grad_norm_(weights, 1)
    optimiser.step()
    weights[-1].sum().item()
    seconds = time.perf_counter() - started
    for weight, earlier in zip(weights, before, strict=True):
        weight.data, weight.grad = earlier.data, None
    return seconds, gradient


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=list(SHAPES), default="cpu")
    parser.add_argument("--layers", type=int)
    options = parser.parse_args()
    shape, ratios = SHAPES[options.device], {}
    layers = options.layers or shape.layers
    vocabulary = shape.full["vocab_size"] * layers // shape.full["num_hidden_layers"]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        sizes = shape.full | {"num_hidden_layers": layers, "vocab_size": vocabulary}
        save_model(random_model(sizes, options.device), folder)
        config = load_config(shape.config, [f"model.name={folder}"])
        ours = EpisodeTrainer(config, load_policy(config), folder)
        stock = stock_trainer(config, load_policy(config), folder)
    sides = partial(timed, ours.model, ours.accumulate), partial(timed, stock.model, partial(stock_passes, stock))
    for side in sides:
        side([episode.sample(episode.replies) for episode in group(300, vocabulary, 2)])  # warms the kernels

    print(f"{layers} layers, {ours.model.dtype}, {torch.get_num_threads()} threads, {options.device}")
    table("prompt", "trainer", "tokens", "seconds", "over rolltap's", "gradient's distance from rolltap's")
    for agent, prompt in PROMPTS.items():
        episodes = group(prompt, vocabulary)
        layouts = {"merged": [episode.sample(episode.replies) for episode in episodes]}
        if prompt == min(PROMPTS.values()):  # a longer prompt only costs this baseline more
            layouts["per call"] = [episode.sample([reply]) for episode in episodes for reply in episode.replies]
        own_seconds, own = sides[0](layouts["merged"])
        distinct = prompt + sum(episode.replies[-1].stop - prompt for episode in episodes)
        row(f"{prompt:,} ({agent})", "rolltap", f"{distinct:,}", own_seconds, "", "")
        for layout, samples in layouts.items():
            seconds, gradient = sides[1](samples)
            ratios[agent, layout] = ratio = seconds / own_seconds
            tokens = sum(len(weighted.sample.input_ids) for weighted in samples)
            row(
                "", f"stock TRL, {layout}", f"{tokens:,}", seconds, ratio, f"{(gradient - own).norm() / own.norm():.0e}"
            )
    suffix = "_gpu" * (options.device == "cuda")
    record(
        {
            f"update_vs_per_call{suffix}": ratios["mini-swe-agent", "per call"],
            f"update_vs_trl{suffix}": ratios["Codex", "merged"],
            f"update_vs_trl_shortest_prompt{suffix}": ratios["mini-swe-agent", "merged"],
        }
    )


if __name__ == "__main__":
    main()
