"""Whole trainings of SmolLM2-135M, by rolltap and by stock TRL: sampled tokens a second, and time to the same success.

python benchmarks/training/sampling.py

Both get the one-turn shell tasks in the same order, and the same prompt, batch, stop tokens, LoRA, optimiser,
precision, threads and sandboxed check. Each is a process of its own, timed from start to exit. rolltap's sampling time
includes running, scoring and recording the episodes, and TRL's is its generation alone. rolltap measures both adapters.
"""

import asyncio
import json
import os
import random
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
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
    os.environ.setdefault("GOMP_SPINCOUNT", "10000")  # as the command line does
    from rolltap.trainer.loop import train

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
        **{"loss_type": "dapo", "beta": 0, "bf16": False, "activation_checkpointing": False, "shuffle_dataset": False},
        **{"use_cpu": True, "report_to": "none", "save_strategy": "no", "disable_tqdm": True, "logging_steps": 1},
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


def trained(side: str, steps: int) -> dict[str, Any]:
    started, name = time.monotonic(), f"{side}-{steps}"
    subprocess.run([sys.executable, __file__, side, str(steps)], check=True)
    wall = time.monotonic() - started
    tokens, seconds = json.loads((FOLDER / name / "sampled.json").read_text())
    return {"side": side, "steps": steps, "tokens": tokens, "rate": tokens / seconds, "wall": wall, "at": success(name)}


def main() -> None:
    shutil.rmtree(FOLDER, ignore_errors=True)
    start, before = success(None)  # which also downloads the model
    results = [ours := trained("rolltap", STEPS), stock := trained("trl", STEPS)]
    if stock["at"][0] <= start:
        raise SystemExit("stock TRL learnt nothing, so there is no success to reach")
    if ours["at"][0] < stock["at"][0]:  # TRL's result is the target
        results.append(trained("rolltap", 2 * STEPS))
    table("trainer", "steps", "sampled tokens", "a second", "wall seconds", "held-out success")
    row("none", 0, "", "", "", before)
    for result in results:
        row(*(result[key] for key in ("side", "steps", "tokens", "rate", "wall")), result["at"][1])
    reached = next((r["wall"] for r in results if r is not stock and r["at"][0] >= stock["at"][0]), None)
    record({"sampling_vs_trl": ours["rate"] / stock["rate"], "success_vs_trl": reached and stock["wall"] / reached})


if __name__ == "__main__":
    if sys.argv[1:]:
        with opened("-".join(sys.argv[1:]), int(sys.argv[2]), heldout=0) as own:
            sampled = {"rolltap": by_rolltap, "trl": by_trl}[sys.argv[1]](own)
            (own.folder / "sampled.json").write_text(json.dumps(sampled))
    else:
        main()
