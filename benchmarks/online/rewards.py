"""Train SmolLM2-135M on Banking77 with each kind of reward, beside plain GRPO on the same budget of sampled tokens.

    python benchmarks/online/rewards.py DATA [--only judge]

With one request an episode, plain GRPO is told the right intent. The ranking judge and the teacher, both
SmolLM2-1.7B, are not. With four requests an episode, plain GRPO gets the share that was right, and `turns` also each
turn's own score. All are measured greedily, on the test file's requests.
"""

import re
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from statistics import fmean
from typing import Any

import rolltap
from banking import MODEL, SYSTEM, Row, answer_in_turn, data_parser, is_right, read_rows
from figures import row, table
from rolltap.core.config_files import apply_override

LARGER = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
FOLDER = Path("build/online/rewards")
SAMPLED_TOKENS = 5000
STEPS = 12  # over which the learning rate falls. The budget ends each training sooner
TURNS = 4


async def told(task: Row, episode: rolltap.Episode) -> dict[str, Any]:
    replies = await answer_in_turn(task["requests"], episode)
    right = [float(is_right(reply, request)) for reply, request in zip(replies, task["requests"], strict=True)]
    return {"reward": fmean(right), "turn_rewards": right}


async def told_the_share(task: Row, episode: rolltap.Episode) -> float:
    return float((await told(task, episode))["reward"])


async def untold(task: Row, episode: rolltap.Episode) -> float | None:
    """Only the held-out tasks get their true score."""
    share = await told_the_share(task, episode)
    return share if task["split"] == "heldout" else None


ARMS: dict[str, tuple[Callable[..., Any], int]] = {  # each one's agent, and its requests an episode
    "grpo": (told_the_share, 1),
    "judge": (untold, 1),
    "teacher": (told_the_share, 1),
    "grpo-long": (told_the_share, TURNS),
    "turns": (told, TURNS),
}


def tasks_of(rows: list[Row], split: str, turns: int) -> list[Row]:
    tasks = []
    for start in range(0, len(rows) - turns + 1, turns):
        requests = rows[start : start + turns]
        instruction = f"{SYSTEM} " + " ".join(request["instruction"] for request in requests)
        tasks.append({"instruction": instruction, "requests": requests, "split": split})
    return tasks


@contextmanager
def serving_the_judge() -> Iterator[str]:
    command = [
        sys.executable,
        "-m",
        "rolltap",
        "serve",
        "--model",
        LARGER,
        "--port=0",
        f"--traces={FOLDER}/judge-calls",
    ]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout
            yield re.findall(r"http://\S+/v1", process.stdout.readline())[0]
        finally:
            process.terminate()


def train(arm: str, data: Path, first: int, overrides: list[str]) -> tuple[object, ...]:
    agent, turns = ARMS[arm]
    tasks = tasks_of(read_rows(data, "train", first), "train", turns)
    heldout = tasks_of(read_rows(data, "test", first), "heldout", turns)
    config: dict[str, Any] = {
        "name": arm,
        "runs": str(FOLDER),
        "model": {"name": MODEL},
        "rollout": {"tasks_per_step": 16 // turns, "group_size": 6},
        "train": {"steps": STEPS, "learning_rate": 5e-4},
        "guards": {"collapse": False, "sampled_tokens": SAMPLED_TOKENS},
    }
    if arm == "teacher":
        config["teacher"] = {"name": LARGER, "dtype": "bfloat16", "reward_weight": 0}
    for override in overrides:
        apply_override(override, config)

    with serving_the_judge() if arm == "judge" else nullcontext() as url:
        if url:  # it would grade each held-out episode too, so those are measured apart
            judged = config | {"tasks": {"judge": {"model": LARGER, "url": url, "rank": True, "temperature": 0}}}
            report = rolltap.train(judged, tasks=tasks + heldout[:1], rollout=agent, fresh=True)
        else:
            report = rolltap.train(config, tasks=tasks + heldout[:1], rollout=agent, fresh=True)

    config["model"]["adapter"] = str(FOLDER / arm / "adapter")
    measured = rolltap.evaluate(config, tasks=heldout, rollout=told_the_share, against="base")
    with rolltap.Traces(FOLDER / arm) as traces:
        [sampled] = traces.sql("SELECT sum(turn_tokens)::INT AS n FROM summary WHERE phase = 'train'").to_pylist()
    before, after = (f"{measured[side]['reward']:.1%}" for side in ("against", "eval"))
    return arm, turns, report["steps"], sampled["n"], before, after, report["seconds"]


def main() -> None:
    parser = data_parser(__doc__)
    parser.add_argument("--only", action="append", choices=ARMS)
    arguments = parser.parse_args()
    results = [train(arm, arguments.data, arguments.first, arguments.set) for arm in arguments.only or ARMS]
    table("reward", "requests an episode", "steps", "sampled tokens", "before", "after", "seconds")
    for result in results:
        row(*result)


if __name__ == "__main__":
    main()
