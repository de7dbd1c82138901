"""Ten intents of Banking77 (Casanueva et al., PolyAI, 2020; CC BY 4.0), and an agent that names a request's intent.

A reply is held to a schema that lists the ten, so none of a gain is format, and chance is 10%. The ten are every eighth
intent in alphabetical order. Settings were chosen on those from the first, and results are for those from the fifth.
"""

import argparse
import csv
import json
import random
from pathlib import Path
from typing import Any

import aiohttp

import rolltap

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SYSTEM = "Name the intent of the bank customer's request."

Row = dict[str, Any]


def data_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="holds the publisher's files, as banking77-train.csv and -test.csv")
    parser.add_argument("--first", type=int, default=4, help="the place of the first of the ten intents")
    parser.add_argument("--set", action="append", default=[], metavar="KEY.PATH=VALUE", help="overrides a setting")
    return parser


def read_rows(data: Path, part: str, first: int) -> list[Row]:
    """Read the ten intents' rows of one file, in a fixed random order."""
    with (data / f"banking77-{part}.csv").open(encoding="utf-8", newline="") as file:
        published = list(csv.DictReader(file))
    intents = sorted({row["category"] for row in published})[first::8]
    rows = [
        {"instruction": row["text"], "intent": row["category"], "intents": intents}
        for row in published
        if row["category"] in intents
    ]
    random.Random(0).shuffle(rows)
    return rows


def request_body(messages: list[dict[str, str]], intents: list[str]) -> dict[str, Any]:
    schema = {
        "type": "object",
        "properties": {"intent": {"enum": intents}},
        "required": ["intent"],
        "additionalProperties": False,
    }
    return {
        "model": "support",
        "messages": [{"role": "system", "content": SYSTEM}, *messages],
        "max_tokens": 32,
        "response_format": {"type": "json_schema", "json_schema": {"name": "intent", "schema": schema}},
    }


def is_right(reply: str, row: Row) -> bool:
    try:
        return bool(json.loads(reply)["intent"] == row["intent"])
    except ValueError:  # it ran into the token limit
        return False


async def answer_in_turn(rows: list[Row], episode: rolltap.Episode) -> list[str]:
    """Put the requests to the policy in one conversation, and return its replies."""
    messages = []
    async with aiohttp.ClientSession(headers={"Authorization": f"Bearer {episode.api_key}"}) as http:
        for row in rows:
            messages.append({"role": "user", "content": row["instruction"]})
            body = request_body(messages, row["intents"])
            async with http.post(f"{episode.base_url}/chat/completions", json=body, raise_for_status=True) as response:
                reply = (await response.json())["choices"][0]["message"]["content"]
            messages.append({"role": "assistant", "content": reply})
    return [message["content"] for message in messages[1::2]]


async def rollout(task: Row, episode: rolltap.Episode) -> float:
    [reply] = await answer_in_turn([task], episode)
    return float(is_right(reply, task))
