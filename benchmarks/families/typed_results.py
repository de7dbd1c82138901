"""Three agent libraries on a real model: does each call its tool, return the right typed result, and keep one chain?

Usage: python benchmarks/families/typed_results.py MODEL   `make build/langgraph` installs LangGraph first.
"""

import asyncio
import os
import sys
import tempfile
from pathlib import Path

os.environ["LANGSMITH_TRACING"] = "false"
sys.path.append(str(Path(__file__).parents[2] / "build" / "langgraph"))

import agents
import pydantic_ai
from langchain.agents import create_agent
from langchain_openai import ChatOpenAI
from openai import AsyncOpenAI
from pydantic import BaseModel
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

from rolltap.gateway.process import gateway_process
from rolltap.gateway.settings import GatewaySettings
from rolltap.traces.samples import samples
from rolltap.traces.store.reader import TraceReader
from rolltap.traces.types import Message

STOCK = {"hammer": 417, "ladder": 62, "bucket": 985, "chisel": 233}
INSTRUCTIONS = "You answer questions about a warehouse. Look the item up first."
MAX_TOKENS = 96
MAX_TURNS = 4


class Answer(BaseModel):
    count: int


def count_stock(item: str) -> int:
    """Count how many of an item are in stock.

    Args:
        item: The item's name.
    """
    return STOCK.get(item.lower().removesuffix("s"), 0)


async def openai_agents(url: str, question: str) -> Answer:
    agent = agents.Agent(
        name="Clerk",
        instructions=INSTRUCTIONS,
        model=agents.OpenAIResponsesModel("policy", AsyncOpenAI(base_url=url, api_key="none")),
        model_settings=agents.ModelSettings(temperature=0, max_tokens=MAX_TOKENS),
        tools=[agents.function_tool(count_stock)],
        output_type=Answer,
    )
    options = agents.RunConfig(tracing_disabled=True)
    result = await agents.Runner.run(agent, question, max_turns=MAX_TURNS, run_config=options)
    return result.final_output_as(Answer, raise_if_incorrect_type=True)


async def langgraph(url: str, question: str) -> Answer:
    model = ChatOpenAI(model="policy", base_url=url, api_key="none", temperature=0, max_tokens=MAX_TOKENS)
    agent = create_agent(model, tools=[count_stock], system_prompt=INSTRUCTIONS, response_format=Answer)
    result = await agent.ainvoke({"messages": [("user", question)]}, {"recursion_limit": 2 * MAX_TURNS})
    return result["structured_response"]


async def pydantic(url: str, question: str) -> Answer:
    model = OpenAIChatModel("policy", provider=OpenAIProvider(base_url=url, api_key="none"))
    agent = pydantic_ai.Agent(model, instructions=INSTRUCTIONS, tools=[count_stock], output_type=Answer)
    result = await agent.run(
        question,
        model_settings={"temperature": 0, "max_tokens": MAX_TOKENS},
        usage_limits=pydantic_ai.UsageLimits(request_limit=MAX_TURNS),
    )
    return result.output


async def main(model: str, folder: Path) -> None:
    settings = GatewaySettings.model_validate({"model": {"name": model}, "traces": folder / "traces", "port": 0})
    async with gateway_process(settings, folder / "gateway.log") as url:
        for library in (openai_agents, langgraph, pydantic):
            episodes = [f"{library.__name__}-{item}" for item in STOCK]
            asked = [
                library(f"{url}/e/{episode}/v1", f"How many {item}s are in stock?")
                for episode, item in zip(episodes, STOCK, strict=True)
            ]
            answers = await asyncio.gather(*asked, return_exceptions=True)
            right = sum(answer == Answer(count=count) for answer, count in zip(answers, STOCK.values(), strict=True))
            traces = TraceReader(folder / "traces").read(episodes)
            chained = sum(len(samples(trace)) == 1 for trace in traces)
            print(f"{library.__name__}: {right} of {len(STOCK)} right, {chained} in one chain", flush=True)
            for answer in answers:
                if isinstance(answer, BaseException):
                    print(f"    {answer!r:.160}")
            for trace in traces:
                print("   ", [_said(call.reply) for call in trace.calls])


def _said(reply: Message) -> str:
    return reply.content + " ".join(call.name + call.arguments for call in reply.tool_calls)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        asyncio.run(main(sys.argv[1], Path(temporary)))
