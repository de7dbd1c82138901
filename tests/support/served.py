"""A gateway that is put together from its settings, as `rolltap serve` does it. By default its engine is scripted."""

import socket
from contextlib import AsyncExitStack, asynccontextmanager

import aiohttp
import openai

import scripted
from rolltap.gateway.http.auth import Access
from rolltap.gateway.serve import listening, open_gateway
from rolltap.gateway.settings import GatewaySettings


@asynccontextmanager
async def served(folder, **options):
    defaults = {"model": {"name": scripted.MODEL}, "engine": {"kind": "scripted:open_engine"}, "traces": folder}
    settings = GatewaySettings(**defaults | options)
    async with AsyncExitStack() as stack:
        gateway = await open_gateway(settings, stack)
        listener = socket.create_server(("127.0.0.1", settings.port if "port" in options else 0))
        access = Access(settings.admin_key, settings.score_key, settings.agent_key)
        async with (
            listening(gateway, listener, access, upstream=settings.upstream) as url,
            aiohttp.ClientSession() as http,
            openai.AsyncOpenAI(base_url=url, api_key="none", max_retries=0) as sdk,
        ):
            yield scripted.Rig(url, gateway, folder, http, sdk)
