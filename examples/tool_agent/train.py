"""Train agent.py on ten intents of Banking77 (Casanueva et al., PolyAI, 2020; CC BY 4.0).

    python examples/tool_agent/train.py [--data FOLDER] [--seed 1] [--shuffle-rewards]

The ten are every eighth intent, in alphabetical order. The publisher's test file is held out.
"""

import argparse
import csv
import io
import random
import tomllib
from pathlib import Path
from typing import Any, get_args
from urllib.request import urlopen

from agent import Ticket, Topic, route
from agents import ModelBehaviorError
from directory import serving
from openai import AsyncOpenAI

import rolltap

HERE = Path(__file__).parent
PUBLISHER = "https://raw.githubusercontent.com/PolyAI-LDN/task-specific-datasets/master/banking_data"
TOPICS = get_args(Topic)
VALIDATION_ROWS, TRAINING_ROWS = 5, 30  # of each topic, so that none is rare


def read_rows(part: str, folder: Path | None) -> list[dict[str, str]]:
    url = (folder / f"banking77-{part}.csv").absolute().as_uri() if folder else f"{PUBLISHER}/{part}.csv"
    with urlopen(url) as file:
        rows = csv.DictReader(io.TextIOWrapper(file, encoding="utf-8", newline=""))
        return [{"instruction": row["text"], "topic": row["category"]} for row in rows if row["category"] in TOPICS]


def read_tasks(folder: Path | None) -> list[dict[str, str]]:
    published = read_rows("train", folder)
    random.Random(0).shuffle(published)
    splits = {"validation": [], "train": [], "heldout": read_rows("test", folder)}
    for topic in TOPICS:
        rows = [row for row in published if row["topic"] == topic]
        splits["validation"] += rows[:VALIDATION_ROWS]
        splits["train"] += rows[VALIDATION_ROWS:][:TRAINING_ROWS]
    return [row | {"split": split} for split, rows in splits.items() for row in rows]


def train(config: dict[str, Any], tasks: list[dict[str, str]]) -> dict[str, Any]:
    client = AsyncOpenAI(api_key="set for each episode")

    async def rollout(task: dict[str, str], episode: rolltap.Episode) -> dict[str, Any]:
        ticket = Ticket(id=episode.episode_id, request=task["instruction"], directory_url=directory.url)
        try:
            desk = await route(ticket, client.with_options(base_url=episode.base_url, api_key=episode.api_key))
        except ModelBehaviorError:  # a reply ran into the token limit
            desk = None
        topic = directory.first_topics.pop(ticket.id, None)
        return {
            "reward": topic == task["topic"] and desk == directory.desks[topic],
            "right_topic": topic == task["topic"],  # the skill
            "right_form": topic is not None and desk == directory.desks[topic],  # it named the desk that it was given
            "evidence": f"looked up {topic} and answered {desk}, for a request about {task['topic']}",
        }

    with serving(TOPICS) as directory:
        return rolltap.train(config, tasks=tasks, rollout=rollout)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument(
        "--data", type=Path, help="holds banking77-train.csv and banking77-test.csv; else they download"
    )
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--shuffle-rewards", action="store_true", help="the control: it should learn nothing")
    arguments = parser.parse_args()

    config = tomllib.loads((HERE / "tool_agent.toml").read_text(encoding="utf-8"))
    config["seed"] = arguments.seed
    config["train"]["algorithm"] = f"{HERE / 'algorithm.py'}:HardTasksFirst"
    config["train"]["shuffle_rewards"] = arguments.shuffle_rewards
    train(config, read_tasks(arguments.data))


if __name__ == "__main__":
    main()
