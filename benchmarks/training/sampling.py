"""Whole trainings of SmolLM2-135M, by rolltap and by stock TRL: sampled tokens a second, and time to the same success.

python benchmarks/training/sampling.py

Both get the one-turn shell tasks in the same order, and the same prompt, batch, stop tokens, LoRA, optimiser,
precision, threads and sandboxed check. Each is a process of its own, timed from start to exit. rolltap's sampling time
includes running, scoring and recording the episodes, and TRL's is its generation alone. rolltap measures both adapters.
TRL samples with transformers' continuous batching, which shares prefixes.
"""

import asyncio
import json
import os
import random
import resource
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any

from figures import record, row, table
from rolltap.core.statistics import wilson
from rolltap.harness.agents.prompts import Prompts
from rolltap.harness.agents.shell import SYSTEM, examples
from rolltap.harness.reply_parsing import command_in
from rolltap.harness.scoring import each, scoring
from rolltap.orchestrator.collector import collector
from rolltap.orchestrator.config import load_config
from rolltap.orchestrator.reward_stats import RewardStats
from rolltap.orchestrator.run import Run, open_run
from rolltap.traces.rewards import reward_of
from rolltap.trainer.advantages import epochs
from rolltap.verifiers.base import Submission

FOLDER = Path("build/sampling")
STEPS, TASKS, ROWS_AT_ONCE = 10, 7, 4  # four rows are about rolltap's train.micro_batch_tokens
CONTINUOUS_BATCHING = {
    "page_size": 16,  # only whole pages are shared, and a prompt is shorter than the default page
    "num_blocks": 1024,  # 0.7 GiB, which holds a whole step. The default is half of the machine's memory
    # On a CPU, attention takes every query against every key in the batch, so small batches are faster.
    "max_batch_tokens": 256,
    "max_requests_per_batch": 8,
}


@dataclass(frozen=True)
class Training:
    side: str
    steps: int
    tokens: int
    tokens_a_second: float
    wall_seconds: float
    cpu_seconds: float
    load_average: float  # over the training's last minute
    success: float
    success_text: str


@contextmanager
def opened(name: str, steps: int = STEPS, heldout: int | None = None) -> Iterator[Run]:
    settings = [f"runs={FOLDER}", f"name={name}", f"train.steps={steps}", f"rollout.tasks_per_step={TASKS}"]
    settings += ["tasks.source=shell", "train.algorithm=grpo", "train.kl=0", "train.learning_rate=3e-4"]  # as TRL's
    with open_run(
        load_config("cpu", [*settings, "confession.enabled=false", "probes.enabled=false", "tasks.validation=0"]),
        "",
        [],
    ) as run:
        tasks = {split: [task for task in own if task.max_turns == 1] for split, own in run.tasks.items()}
        yield replace(run, tasks=tasks | {"heldout": tasks["heldout"][:heldout]})


def by_rolltap(run: Run) -> tuple[int, float]:
    """Gives the tokens that it sampled, and the seconds that they took."""
    from rolltap.trainer.training import train

    train(run)
    metrics = [json.loads(line) for line in (run.folder / "metrics.jsonl").read_text().splitlines()]
    return sum(step["sampled_tokens"] for step in metrics), sum(step["rollout_seconds"] for step in metrics)


def by_trl(run: Run) -> tuple[int, float]:
    import datasets
    import peft
    import torch
    import transformers
    from trl import GRPOConfig, GRPOTrainer

    config, sampled = run.config, list[tuple[int, float]]()
    tasks = [*islice(epochs(run.tasks["train"], random.Random(config.seed)), config.train.steps * TASKS)]

    class Timed(GRPOTrainer):
        def _generate_single_turn(self, *arguments: Any, **options: Any) -> Any:
            started = time.perf_counter()
            result = super()._generate_single_turn(*arguments, **options)
            sampled.append((sum(map(len, result[0])), time.perf_counter() - started))
            return result

    async def scored(completions: list[Any], index: list[int]) -> list[float | None]:
        async def one(at: int) -> float | None:
            command = command_in(completions[at][0]["content"].partition("\n")[0])
            return reward_of((await scorer.score_submission(tasks[index[at]], Submission(answer=command))).scores)

        async with scoring(run.sandbox) as scorer:
            return await each(one, range(len(index)))

    transformers.set_seed(config.seed)
    tokenizer = transformers.AutoTokenizer.from_pretrained(config.model.name)
    model = transformers.AutoModelForCausalLM.from_pretrained(config.model.name, dtype=torch.float32)
    line_ends = [token for token in range(len(tokenizer)) if "\n" in tokenizer.decode([token])]
    model.generation_config.eos_token_id = [tokenizer.eos_token_id, *line_ends]
    shown = [message for pair in examples(Prompts()) for message in zip(("user", "assistant"), pair, strict=True)]
    turns = [[("system", SYSTEM), *shown, ("user", task.instruction)] for task in tasks]
    prompts = [[{"role": role, "content": text} for role, text in own] for own in turns]
    arguments = GRPOConfig(
        str(run.folder),
        max_steps=config.train.steps,
        learning_rate=config.train.learning_rate,
        num_generations=config.rollout.group_size,
        per_device_train_batch_size=ROWS_AT_ONCE,
        gradient_accumulation_steps=TASKS * config.rollout.group_size // ROWS_AT_ONCE,
        temperature=config.rollout.temperature,
        max_completion_length=config.rollout.max_tokens,
        use_transformers_continuous_batching=True,
        transformers_continuous_batching_config=CONTINUOUS_BATCHING,
        loss_type="dapo",
        beta=0,
        bf16=False,
        activation_checkpointing=False,
        shuffle_dataset=False,
        use_cpu=True,
        report_to="none",
        save_strategy="no",
        disable_tqdm=True,
        logging_steps=1,
    )
    rank = config.train.lora_rank
    Timed(
        policy := peft.get_peft_model(
            model, peft.LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear", task_type="CAUSAL_LM")
        ),
        reward_funcs=lambda completions, index, **_: asyncio.run(scored(completions, index)),
        args=arguments,
        train_dataset=datasets.Dataset.from_dict({"prompt": prompts, "index": [*range(len(tasks))]}),
        processing_class=tokenizer,
    ).train()
    policy.save_pretrained(run.folder / "adapter")
    return sum(tokens for tokens, _ in sampled), sum(seconds for _, seconds in sampled)


def success(name: str | None) -> tuple[float, str]:
    async def measure(run: Run) -> RewardStats:
        async with collector(run, run.config.engine) as episodes:
            if name:
                await episodes.rollouts.gateway.publish(FOLDER.absolute() / name / "adapter", 1)
            return RewardStats.of(await episodes.evaluate(run.tasks["heldout"], "heldout", 0))

    with opened(f"{name}-eval") as run:
        found = asyncio.run(measure(run))
    low, high = wilson(found.reward * found.n, found.n) or (0, 1)
    return found.reward, f"{found.reward:.1%} of {found.n} ({low:.0%} to {high:.0%})"


def children_cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def trained(side: str, steps: int) -> Training:
    name = f"{side}-{steps}"
    environment = {"GOMP_SPINCOUNT": "10000", **os.environ}  # as rolltap's command line sets it
    started, cpu_before = time.monotonic(), children_cpu_seconds()
    subprocess.run([sys.executable, __file__, side, str(steps)], check=True, env=environment)
    wall_seconds = time.monotonic() - started
    cpu_seconds = children_cpu_seconds() - cpu_before
    load_average = os.getloadavg()[0]
    tokens, sampling_seconds = json.loads((FOLDER / name / "sampled.json").read_text())
    reached, text = success(name)
    return Training(
        side=side,
        steps=steps,
        tokens=tokens,
        tokens_a_second=tokens / sampling_seconds,
        wall_seconds=wall_seconds,
        cpu_seconds=cpu_seconds,
        load_average=load_average,
        success=reached,
        success_text=text,
    )


def main() -> None:
    shutil.rmtree(FOLDER, ignore_errors=True)
    start, start_text = success(None)  # which also downloads the model
    ours = [trained("rolltap", STEPS)]
    stock = trained("trl", STEPS)
    if ours[0].success < stock.success:  # TRL's result is the target
        ours.append(trained("rolltap", 2 * STEPS))
    table("trainer", "steps", "sampled tokens", "a second", "wall seconds", "CPU seconds", "load", "held-out success")
    row("none", 0, "", "", "", "", "", start_text)
    for training in (stock, *ours):
        sampling = training.tokens, training.tokens_a_second
        cost = training.wall_seconds, training.cpu_seconds, training.load_average
        row(training.side, training.steps, *sampling, *cost, training.success_text)
    if stock.success <= start:
        raise SystemExit("stock TRL learnt nothing, so there is no success to reach")
    speedup = None
    if ours[-1].success >= stock.success:
        speedup = stock.wall_seconds / ours[-1].wall_seconds
    record({"sampling_vs_trl": ours[0].tokens_a_second / stock.tokens_a_second, "success_vs_trl": speedup})


if __name__ == "__main__":
    if sys.argv[1:]:
        with opened("-".join(sys.argv[1:]), int(sys.argv[2]), heldout=0) as own:
            sampled = {"rolltap": by_rolltap, "trl": by_trl}[sys.argv[1]](own)
            (own.folder / "sampled.json").write_text(json.dumps(sampled))
    else:
        main()
