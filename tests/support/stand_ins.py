"""A gateway in front of stand-ins for outside engines."""

from contextlib import AsyncExitStack, asynccontextmanager

from aiohttp.test_utils import TestServer

import sglang_stand_in
import vllm_stand_in
from rolltap.gateway.engines.registry import engine_opener
from rolltap.gateway.settings import EngineSettings, ModelSettings
from scripted import MODEL, ScriptedEngine, running

BUILDERS = {"vllm": vllm_stand_in.build, "sglang": sglang_stand_in.build}


class Backend(ScriptedEngine):
    """It notes the adapters that it is given, and holds at most the last."""

    def __init__(self, tokenizer):
        super().__init__(tokenizer, "one two three")
        self.loaded = []

    async def load_adapter(self, path, version):
        self.loaded.append(path)

    async def load_checkpoint(self, path, version):
        self.loaded.append(path)


class StandIn:
    """It can die, and start again on the same port with nothing loaded."""

    def __init__(self, kind, tokenizer, **options):
        self.kind, self.tokenizer, self.options, self.port = kind, tokenizer, options, 0

    async def start(self, model=MODEL):
        self.backend = Backend(self.tokenizer)
        app, self.adapters = BUILDERS[self.kind](self.backend, model, **self.options)
        self.server = TestServer(app, port=self.port)
        await self.server.start_server()
        self.port = self.server.port

    async def die(self):
        for connection in self.server.runner.server.connections if not self.server.closed else ():
            if connection.transport:
                connection.transport.abort()
        await self.server.close()


@asynccontextmanager
async def behind(kind, codec, folder, count=1, model=MODEL, **options):
    """Gives the rig, then each stand-in."""
    async with AsyncExitStack() as stack:
        servers = [StandIn(kind, codec.tokenizer, **options) for _ in range(count)]
        for server in servers:
            await server.start()
            stack.push_async_callback(server.die)
        settings = EngineSettings(kind=kind, url=[f"http://127.0.0.1:{server.port}/v1" for server in servers])
        engine = await engine_opener(kind)(settings, ModelSettings(name=model), None)
        stack.push_async_callback(engine.close)
        yield await stack.enter_async_context(running(codec, folder, engine)), *servers
