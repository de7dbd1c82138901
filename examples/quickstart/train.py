import reasoning_gym
from pydantic import constr
from pydantic_ai import Agent, NativeOutput
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

import rolltap

agent = Agent(output_type=NativeOutput(constr(max_length=20)))
puzzles = reasoning_gym.create_dataset("needle_haystack", size=1000, seed=0, min_num_statements=3, max_num_statements=4)


async def rollout(task, episode):
    model = OpenAIChatModel("policy", provider=OpenAIProvider(episode.base_url, episode.api_key))
    result = await agent.run(task["question"], model=model)
    return puzzles.score_answer(result.output, task)


config = {"model": {"name": "HuggingFaceTB/SmolLM2-135M-Instruct"}, "train": {"steps": 10, "learning_rate": 5e-4}}
rolltap.train(config, tasks=puzzles, rollout=rollout)
