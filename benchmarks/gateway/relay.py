"""The floor: a relay that reads nothing and records nothing. python relay.py PORT ENGINE_URL"""

import sys

import aiohttp
import uvloop
from aiohttp import web


async def build() -> web.Application:
    http = aiohttp.ClientSession(sys.argv[2], connector=aiohttp.TCPConnector(limit=0))

    async def relay(request: web.Request) -> web.StreamResponse:
        async with http.request(request.method, request.path, data=await request.read()) as upstream:
            response = web.StreamResponse(headers={"Content-Type": upstream.content_type})
            await response.prepare(request)
            async for data in upstream.content.iter_any():
                await response.write(data)
            return response

    app = web.Application(client_max_size=1 << 27)
    app.router.add_route("*", "/{path:.*}", relay)
    app.on_cleanup.append(lambda _: http.close())
    return app


web.run_app(build(), host="127.0.0.1", port=int(sys.argv[1]), print=None, loop=uvloop.new_event_loop())
