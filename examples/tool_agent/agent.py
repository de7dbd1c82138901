"""A bank's support agent, on the OpenAI Agents SDK. It looks up the desk for a request's topic, and names that desk."""

import asyncio
import json
from dataclasses import dataclass
from typing import Literal
from urllib.parse import urlencode
from urllib.request import ProxyHandler, build_opener

from agents import Agent, ModelSettings, OpenAIResponsesModel, RunConfig, RunContextWrapper, Runner, function_tool
from openai import AsyncOpenAI
from pydantic import BaseModel

Topic = Literal[
    "activate_my_card",
    "cancel_transfer",
    "card_payment_not_recognised",
    "country_support",
    "exchange_rate",
    "getting_virtual_card",
    "pending_transfer",
    "top_up_by_bank_transfer_charge",
    "transfer_fee_charged",
    "virtual_card_not_working",
]

_http = build_opener(ProxyHandler({}))


@dataclass
class Ticket:
    id: str
    request: str
    directory_url: str


class Routing(BaseModel):
    desk: int


@function_tool
async def find_desk(context: RunContextWrapper[Ticket], topic: Topic) -> str:
    """Find the desk that handles a topic."""
    ticket = context.context
    url = f"{ticket.directory_url}/desk?{urlencode({'topic': topic, 'ticket': ticket.id})}"
    with await asyncio.to_thread(_http.open, url) as response:
        return json.dumps(json.load(response))


async def route(ticket: Ticket, client: AsyncOpenAI) -> int:
    """Return the number of the desk that should take the ticket."""
    searcher = Agent(
        name="Support",
        instructions="Find the desk for the topic of the customer's request. Then answer with that desk.",
        model=OpenAIResponsesModel("support", client),
        model_settings=ModelSettings(tool_choice="find_desk"),
        tools=[find_desk],
        tool_use_behavior="stop_on_first_tool",
    )
    answerer = searcher.clone(model_settings=ModelSettings(tool_choice="none"), output_type=Routing)
    options = RunConfig(tracing_disabled=True)
    searched = await Runner.run(searcher, ticket.request, context=ticket, run_config=options)
    answered = await Runner.run(answerer, searched.to_input_list(), context=ticket, run_config=options)
    return answered.final_output.desk
