"""Train on one of reasoning-gym's generators, with its own scorer as the reward.

pip install reasoning-gym openai
python examples/reasoning_gym/train.py
"""

from typing import Any

import reasoning_gym
from openai import AsyncOpenAI

import rolltap

CONFIG = {
    "name": "reasoning_gym",
    "model": {"name": "HuggingFaceTB/SmolLM2-135M-Instruct"},
    "rollout": {"max_tokens": 16},
}
PUZZLES = reasoning_gym.create_dataset("chain_sum", size=500, seed=0, max_terms=2, max_digits=2)


async def rollout(task: dict[str, Any], episode: rolltap.Episode) -> float:
    async with AsyncOpenAI(base_url=episode.base_url, api_key=episode.api_key) as client:
        reply = await client.chat.completions.create(
            model="policy", messages=[{"role": "user", "content": task["question"]}]
        )
    answer = (reply.choices[0].message.content or "").strip()
    return float(PUZZLES.score_answer(answer, task))


# A generator may repeat a question under another index. As the instruction, it keeps all its rows in one split.
TASKS = [entry | {"instruction": entry["question"]} for entry in PUZZLES]

if __name__ == "__main__":
    rolltap.train(CONFIG, tasks=TASKS, rollout=rollout)
