from typing import Literal

import reasoning_gym
from pydantic_ai import Agent
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

import rolltap

puzzles = reasoning_gym.create_dataset("family_relationships", size=1500, seed=0, max_family_size=4)
tasks = [{"instruction": puzzle["question"], "answer": puzzle["answer"]} for puzzle in puzzles]
agent = Agent(output_type=Literal[*sorted({task["answer"] for task in tasks})])


async def rollout(task, episode):
    model = OpenAIChatModel("policy", provider=OpenAIProvider(episode.base_url, episode.api_key))
    return (await agent.run(task["instruction"], model=model)).output == task["answer"]


rolltap.train({"model": {"name": "HuggingFaceTB/SmolLM2-135M-Instruct"}}, tasks=tasks, rollout=rollout)
