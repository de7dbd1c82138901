"""Time to a training reward of 0.8: rolltap beside tinker-cookbook's RL loop, on one SkyRL server.

Both get on_skyrl.py's model, task, batch size, rank and learning rate, and keep their own losses and optimisers.
The clock runs from the first training episode to the end of the first step that reaches the reward.

    pip install --no-deps --target build/cookbook tinker-cookbook==0.5.4 tml-renderers chz termcolor blobfile \
        cloudpickle lxml pycryptodomex    # its newest wants a later SDK than SkyRL takes
    PYTHONPATH=build/cookbook python benchmarks/training/beside_cookbook.py ENVIRONMENT
"""

import asyncio
import os
import random
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

sys.path.append(str(Path(__file__).parents[1] / "gpu"))

import chz
import tinker
import transformers
from loop import agent, tasks, teach, tool_result
from tinker_cookbook.rl import train as cookbook
from tinker_cookbook.rl import types as rl

import rolltap
from figures import row, table
from on_skyrl import settings
from skyrl_server import skyrl_server

TARGET = 0.8
SEEDS = (0, 1)
STEPS, TASKS, GROUP = 10, 6, 8
TRIAL_EPISODES = 2 * GROUP


class Played(NamedTuple):
    start: float
    end: float
    reward: float


def on_rolltap(url: str, folder: Path, seed: int, steps: int) -> list[Played]:
    played = []

    async def timed(task: dict[str, Any], episode: Any) -> str:
        start = time.monotonic()
        answer = await agent(task, episode)
        if task["split"] == "train":
            played.append(Played(start, time.monotonic(), answer == task["colour"]))
        return answer

    config = settings(f"rolltap-{seed}-{steps}", url, folder) | {"seed": seed}
    config["train"]["steps"] = steps
    rows = [task for task in tasks() if task["split"] == "train"] + tasks()[-1:]  # a run needs a held-out task
    rolltap.train(config, tasks=rows, rollout=timed)
    return played[TRIAL_EPISODES:]


def on_cookbook(url: str, folder: Path, seed: int, steps: int) -> list[Played]:
    played = []
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder / "taught")
    stop = [tokenizer.eos_token_id]
    rows = [task for task in tasks() if task["split"] == "train"]
    random.Random(seed).shuffle(rows)

    class Box(rl.Env):
        def __init__(self, task: dict[str, Any]) -> None:
            self.task = task
            self.ids: list[int] = []
            self.is_open = False
            self.start = time.monotonic()

        def told(self, text: str) -> tinker.ModelInput:
            messages = [{"role": "user", "content": text}]
            self.ids += tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
            return tinker.ModelInput.from_ints(self.ids)

        async def initial_observation(self) -> Any:
            return self.told(self.task["instruction"]), stop

        async def step(self, action: list[int], *, extra: Any = None) -> rl.StepResult:
            self.ids += action
            reply = tokenizer.decode(action, skip_special_tokens=True)
            if not self.is_open and reply == f"open {self.task['box']}":
                self.is_open = True
                return rl.StepResult(0.0, False, self.told(tool_result(self.task["colour"])), stop)
            reward = float(reply == self.task["colour"])
            played.append(Played(self.start, time.monotonic(), reward))
            return rl.StepResult(reward, True, tinker.ModelInput.empty(), stop)

    class Group(rl.EnvGroupBuilder):
        def __init__(self, task: dict[str, Any]) -> None:
            self.task = task

        async def make_envs(self) -> Sequence[rl.Env]:
            return [Box(self.task) for _ in range(GROUP)]

    class Boxes(rl.RLDataset):
        def get_batch(self, index: int) -> Sequence[rl.EnvGroupBuilder]:
            return [Group(task) for task in rows[index * TASKS : (index + 1) * TASKS]]

        def __len__(self) -> int:
            return steps

    @chz.chz
    class Builder(rl.RLDatasetBuilder):
        async def __call__(self) -> Any:
            return Boxes(), None

    config = cookbook.Config(
        learning_rate=4e-3,
        lora_rank=16,
        max_tokens=8,
        dataset_builder=Builder(),
        model_name=str(folder / "taught"),
        recipe_name="boxes",
        log_path=str(folder / f"cookbook-{seed}-{steps}"),
        base_url=url,
        num_groups_to_log=0,
    )
    asyncio.run(cookbook.main(config))
    return played


def figures_of(played: Sequence[Played]) -> list[object]:
    steps = [played[at : at + TASKS * GROUP] for at in range(0, len(played), TASKS * GROUP)]
    rewards = [fmean(episode.reward for episode in step) for step in steps]
    seconds = [step[-1].end - min(episode.start for episode in played) for step in steps]
    step_seconds = (seconds[-1] - seconds[0]) / (len(steps) - 1)
    reached = next((at for at, reward in enumerate(rewards) if reward >= TARGET), None)
    if reached is None:
        return ["never", "never", step_seconds, rewards[-1]]
    return [reached + 1, seconds[reached], step_seconds, rewards[-1]]


def main(environment: Path, folder: Path) -> None:
    os.environ |= {"TINKER_API_KEY": "tml-none", "TINKER_TELEMETRY": "0"}
    teach("cpu", folder / "taught")
    loops = {"tinker-cookbook": on_cookbook, "rolltap": on_rolltap}
    results = []
    with skyrl_server(environment, folder / "taught", folder / "server", adapters=len(SEEDS) + 2) as url:
        for loop in loops.values():
            loop(url, folder, 0, 1)  # so that the server has compiled
        for seed in SEEDS:
            for name, loop in loops.items():
                results.append([name, seed, *figures_of(loop(url, folder, seed, STEPS))])
    table("loop", "seed", f"steps to {TARGET}", "seconds", "seconds a step", "last step's reward")
    for result in results:
        row(*result)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(sys.argv[1]), Path(scratch))
