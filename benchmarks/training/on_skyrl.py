"""A whole training through a real SkyRL server, beside a control with shuffled rewards.

The task is that of benchmarks/gpu/loop.py: a two-layer Qwen3 must learn that opening a box pays. It fails unless RL
gains on held-out tasks, the control gains far less, and the log-probability gap stays within bounds.

    python benchmarks/training/on_skyrl.py ENVIRONMENT    # skyrl_server.py says how to make one
"""

import json
import sys
import tempfile
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

sys.path.append(str(Path(__file__).parents[1] / "gpu"))

from loop import MIN_GAIN, agent, tasks, teach

import rolltap
from figures import record, row, table
from rolltap.trainer.policy import MAX_GAP
from skyrl_server import skyrl_server


class Result(NamedTuple):
    before: float
    after: float
    last_reward: float
    largest_gap: float
    unscored: int
    step_seconds: float
    seconds: float


def settings(name: str, url: str, folder: Path) -> dict[str, Any]:
    return {
        "name": name,
        "runs": str(folder),
        "model": {"name": str(folder / "taught"), "context_window": 256},
        "engine": {"kind": "tinker", "url": url},
        "sandbox": {"kind": "unconfined"},  # nothing that the model writes is run
        "rollout": {"tasks_per_step": 6, "group_size": 8, "max_tokens": 8, "eval_temperature": 1, "concurrency": 96},
        "train": {"backend": "tinker", "steps": 10, "learning_rate": 4e-3, "validate_every": 5},
    }


def train(name: str, url: str, folder: Path, shuffle_rewards: bool) -> Result:
    config = settings(name, url, folder)
    config["train"]["shuffle_rewards"] = shuffle_rewards
    report = rolltap.train(config, tasks=tasks(), rollout=agent)
    steps = [json.loads(line) for line in (folder / name / "metrics.jsonl").read_text().splitlines()]
    return Result(
        before=report["heldout"]["before"],
        after=report["heldout"]["after"],
        last_reward=steps[-1]["reward"],
        largest_gap=max(step["logprob_gap"] for step in steps),
        unscored=sum(step["unscored"] for step in steps),
        step_seconds=median(step["seconds"] for step in steps),
        seconds=report["seconds"],
    )


def main(environment: Path, folder: Path) -> None:
    teach("cpu", folder / "taught")
    with skyrl_server(environment, folder / "taught", folder / "server") as url:
        trained = train("grpo", url, folder, shuffle_rewards=False)
        control = train("shuffled", url, folder, shuffle_rewards=True)

    table("rewards", "held-out before", "after", "last step's reward", "largest gap", "seconds a step", "in all")
    for name, result in (("true", trained), ("shuffled", control)):
        rewards = result.before, result.after, result.last_reward
        row(name, *rewards, f"{result.largest_gap:.1e}", result.step_seconds, result.seconds)
    gain = trained.after - trained.before
    control_gain = control.after - control.before
    record({"skyrl_heldout_gain": gain, "skyrl_shuffled_gain": control_gain})

    if trained.unscored or control.unscored:
        sys.exit("some episodes were left unscored")
    if not max(trained.largest_gap, control.largest_gap) < MAX_GAP:
        sys.exit(f"the sampler's log-probabilities are over {MAX_GAP} from the trainer's")
    if not gain - max(control_gain, 0) >= MIN_GAIN:
        sys.exit(f"RL gained {gain:.0%} and the control {control_gain:.0%}. RL must lead by {MIN_GAIN:.0%}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(sys.argv[1]), Path(scratch))
