"""Several workers as one gateway. Most tests run two in this process, each on its own port, to choose who is asked."""

import asyncio
import gzip
import json
import socket
import subprocess
import tempfile
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import replace
from pathlib import Path

import aiohttp
import openai
import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from processes import ROLLTAP
from rolltap.core.errors import RolltapError
from rolltap.core.settings import validated
from rolltap.gateway.calls import Gateway
from rolltap.gateway.engines.remote.sharing import SharingByFiles
from rolltap.gateway.engines.remote.vllm import VllmEngine
from rolltap.gateway.episodes.cache import Episodes
from rolltap.gateway.http import limits
from rolltap.gateway.http.auth import Access
from rolltap.gateway.process import gateway_process
from rolltap.gateway.serve import listening
from rolltap.gateway.settings import GatewaySettings
from rolltap.gateway.workers.worker import Worker
from rolltap.traces.samples import chains
from rolltap.traces.store.other_writers import make_writers_reload
from rolltap.traces.store.reader import TraceReader
from rolltap.traces.store.tombstones import write_tombstones
from scripted import MODEL, Rig, assistant, until, user
from stand_ins import StandIn

OF_FIRST, OF_SECOND = "d", "a"  # episodes' names
HELLO = {"messages": [user("hi")]}


@pytest.fixture
async def server(codec_for):
    stand_in = StandIn("vllm", codec_for("smollm2").tokenizer)
    await stand_in.start()
    yield stand_in
    await stand_in.die()


@asynccontextmanager
async def one_worker(worker, server, codec, traces, admin_key):
    async with AsyncExitStack() as stack:
        engine = VllmEngine(f"http://127.0.0.1:{server.port}")
        engine.sharing = SharingByFiles(worker.folder)
        stack.push_async_callback(engine.close)
        await engine.connect(MODEL, None)
        gateway = Gateway(MODEL, codec, engine, Episodes(traces, worker=worker))
        stack.push_async_callback(gateway.episodes.close)
        private = socket.create_server(str(worker.socket_of(worker.index)), family=socket.AF_UNIX)
        public = socket.create_server(("127.0.0.1", 0))
        url = await stack.enter_async_context(listening(gateway, public, Access(admin_key), private=private))
        http = await stack.enter_async_context(aiohttp.ClientSession())
        sdk = await stack.enter_async_context(openai.AsyncOpenAI(base_url=url, api_key="none", max_retries=0))
        yield Rig(url, gateway, traces, http, sdk)


@pytest.fixture
def admin_key():
    return None


@pytest.fixture
async def pair(server, codec_for, tmp_path, admin_key):
    """Both workers' rigs. Each has `stop`."""
    async with AsyncExitStack() as stack:
        first = Worker(count=2, folder=Path(stack.enter_context(tempfile.TemporaryDirectory())))
        assert [first.owner(OF_FIRST), first.owner(OF_SECOND)] == [0, 1]
        rigs = []
        for worker in (first, replace(first, index=1)):
            own = await stack.enter_async_context(AsyncExitStack())
            running = one_worker(worker, server, codec_for("smollm2"), tmp_path / "traces", admin_key)
            rigs.append(await own.enter_async_context(running))
            rigs[-1].stop = own.aclose
        yield rigs


def adapter(folder):
    folder.mkdir(exist_ok=True)
    (folder / "adapter_config.json").write_text("{}")
    return str(folder)


def held(pair):
    return [len(rig.gateway.episodes) for rig in pair]


async def converse(rigs, **options):
    """Take a turn through each rig."""
    messages = []
    for turn, rig in enumerate(rigs):
        messages.append(user(f"turn {turn}"))
        messages.append(assistant((await rig.ask(messages, **options)).message.content))


@pytest.mark.parametrize("stream", [False, True])
async def test_an_episode_stays_with_one_worker_whoever_is_asked_and_however_it_is_named(pair, stream):
    await converse(pair * 2, episode=OF_SECOND, stream=stream)
    assert held(pair) == [0, 1]
    await converse(pair * 2, episode=None, extra_headers={"X-Episode-Id": OF_FIRST}, stream=stream)
    assert held(pair) == [1, 1]
    await converse(pair * 2, episode=None, stream=stream)
    assert held(pair) == [2, 1]
    assert [[len(chain) for chain in chains(trace)] for trace in TraceReader(pair[0].folder)] == [[4]] * 3


async def test_a_response_s_id_leads_to_its_episode_s_worker(pair):
    response = await pair[0].client(OF_SECOND).responses.create(model="any", input="hi")
    for rig in pair:
        response = await rig.client(None).responses.create(model="any", input="on", previous_response_id=response.id)
    assert held(pair) == [0, 1]
    assert [len(chain) for chain in chains(pair[0].trace(OF_SECOND))] == [3]


@pytest.mark.parametrize("admin_key", ["secret"])
async def test_episodes_are_opened_in_turn_and_their_keys_and_scores_work_through_any_worker(pair):
    first, second = pair
    assert (await first.post("/episodes"))[0] == 401
    opened = [(await first.post("/episodes", key="secret"))[1] for _ in range(4)]
    assert held(pair) == [2, 2]
    for episode in opened:
        name, key = episode["episode_id"], episode["api_key"]
        assert episode["base_url"] == f"{first.url}/e/{name}/v1"
        assert (await second.post("/v1/chat/completions", HELLO, key))[0] == 200
        assert (await second.post(f"/episodes/{name}/scores", {"value": 1}, key))[0] == 403
        assert (await second.post(f"/episodes/{name}/scores", {"value": 0.5}, "secret"))[0] == 200
        assert (await first.post(f"/episodes/{name}/end", key="secret"))[1]["calls"] == 1
        assert [score.value for score in first.trace(name).scores] == [0.5]
    assert held(pair) == [2, 2]
    for path in (f"/e/{OF_SECOND}/v1/chat/completions", "/weights", "/head"):
        assert (await first.post(path, HELLO, "wrong"))[0] == 401
    async with first.http.get(f"{first.url}/metrics") as response:
        assert response.status == 401


async def test_a_relayed_call_ends_with_its_client_or_its_episode_and_a_retry_is_known(pair, server):
    first, second = pair
    server.backend.script = [[5, asyncio.Event()], [5, asyncio.Event()]]
    async with first.http.post(f"{first.url}/e/{OF_SECOND}/v1/chat/completions", json=HELLO | {"stream": True}) as left:
        await left.content.readany()
        left.close()
    await until(lambda: TraceReader(first.folder).read([OF_SECOND]))
    waiting = asyncio.create_task(first.post(f"/e/{OF_SECOND}/v1/chat/completions", HELLO))
    await until(lambda: not server.backend.script)
    await second.post(f"/episodes/{OF_SECOND}/end")
    assert (await waiting)[0] == 409
    assert [call.status for call in first.trace(OF_SECOND).calls] == ["undelivered"] * 2

    await first.ask([user("again")], None)
    await second.ask([user("again")], None, extra_headers={"X-Stainless-Retry-Count": "1"})
    [_, retried] = TraceReader(first.folder)
    assert [call.status for call in retried.calls] == ["undelivered", "delivered"]


async def test_a_relayed_body_may_be_large_packed_or_bad(pair, monkeypatch):
    async def send(body, **headers):
        url = f"{pair[0].url}/e/{OF_SECOND}/v1/chat/completions"
        async with pair[0].http.post(url, data=body, headers=headers) as response:
            return response.status

    large = json.dumps(HELLO).encode() + b" " * 900_000
    assert await send(large) == 200
    assert await send(gzip.compress(large), **{"Content-Encoding": "gzip"}) == 200
    assert await send(b"{") == 400
    monkeypatch.setattr(limits, "MAX_BODY_BYTES", 1000)
    assert await send(large) == 413
    assert await send(b"not packed", **{"Content-Encoding": "gzip"}) == 400


async def test_a_deleted_episode_takes_no_more_calls(pair):
    await pair[0].ask([user("hi")], OF_SECOND)
    write_tombstones(pair[0].folder / "journal", [OF_SECOND])
    make_writers_reload(pair[0].folder / "journal")
    with pytest.raises(openai.APIError, match="being deleted"):
        await pair[0].ask([user("hi")], OF_SECOND)


async def test_an_adapter_is_loaded_once_and_stays_while_any_worker_uses_it(pair, server, tmp_path):
    first, second = pair

    async def publish(rig, version):
        assert (await rig.post("/weights", {"adapter": adapter(tmp_path / str(version)), "version": version}))[0] == 200
        return [name.split("-")[1] for name in server.adapters]

    assert await publish(second, 1) == ["1"]
    server.backend.script = [[5, go_on := asyncio.Event(), 2]]
    slow = asyncio.create_task(second.ask([user("slow")], OF_SECOND))
    await until(lambda: server.backend.running)
    assert await publish(first, 2) == ["1", "2"]
    go_on.set()
    await slow
    assert await publish(first, 3) == ["3"]
    assert len(server.backend.loaded) == 3
    for name in (OF_FIRST, OF_SECOND):
        await first.ask([user("hi")], name)
    assert [[call.weight_version for call in first.trace(name).calls] for name in (OF_FIRST, OF_SECOND)] == [
        [3],
        [1, 3],
    ]

    await first.stop()
    assert len(server.adapters) == 1
    await second.stop()
    assert not server.adapters


async def test_an_adapter_gets_a_new_name_only_if_it_was_written_again(pair, server, tmp_path):
    body = {"adapter": adapter(tmp_path / "adapter"), "version": 1}
    names = []
    for rewritten in (False, False, True):
        if rewritten:
            (tmp_path / "adapter" / "adapter_config.json").write_text('{"r": 8}')
        await pair[0].post("/weights", body)
        names += server.adapters
    assert len(names) == 3 and names[0] == names[1] != names[2]


async def test_a_restarted_server_gets_the_adapter_once(pair, server, tmp_path):
    await pair[0].post("/weights", {"adapter": adapter(tmp_path / "adapter"), "version": 1})
    await server.die()
    async with pair[1].http.get(f"{pair[1].url}/health") as response:
        assert (response.status, await response.json()) == (503, {"status": "no engine answers"})
    await server.start()
    await asyncio.gather(*(pair[0].ask([user("hi")], name) for name in (OF_FIRST, OF_SECOND)))
    assert len(server.backend.loaded) == 1


async def test_a_whole_checkpoint_is_refused(pair, tmp_path):
    (tmp_path / "config.json").write_text("{}")
    status, answer = await pair[1].post("/weights", {"adapter": str(tmp_path), "version": 1})
    assert status == 400 and "several workers takes only adapters" in answer["error"]["message"]


async def test_metrics_and_health_cover_all_workers(pair):
    first, second = pair
    for name in (OF_FIRST, OF_SECOND, OF_SECOND):
        await first.ask([user("hi")], name)
    async with second.http.get(f"{second.url}/metrics") as response:
        samples = [
            sample for family in text_string_to_metric_families(await response.text()) for sample in family.samples
        ]
    for name in ("rolltap_requests_total", "rolltap_call_seconds_count"):
        assert {sample.labels["worker"]: sample.value for sample in samples if sample.name == name} == {"0": 1, "1": 2}

    await second.stop()
    async with first.http.get(f"{first.url}/health") as response:
        assert response.status == 503 and "worker 1" in (await response.json())["status"]
    with pytest.raises(openai.InternalServerError, match="worker 1 of the gateway did not answer"):
        await first.ask([user("hi")], OF_SECOND)


@pytest.mark.parametrize(
    ("options", "message"),
    [({}, "the embedded engine"), ({"engine": {"kind": "vllm"}, "memory": {"file": "memory.db"}}, "share memory")],
)
def test_what_workers_cannot_share_is_refused(options, message):
    with pytest.raises(RolltapError, match=message):
        validated(GatewaySettings, {"model": {"name": MODEL}, "workers": 2} | options, "")


async def test_a_run_s_workers_share_weights_and_finish_their_calls_as_it_ends(server, tmp_path):
    engine = {"kind": "vllm", "url": f"http://127.0.0.1:{server.port}"}
    model = {"name": MODEL, "adapter": adapter(tmp_path / "0")}
    settings = GatewaySettings(model=model, engine=engine, traces=tmp_path / "traces", port=0, workers=2)

    async def go_on_once_the_port_has_closed():
        with suppress(aiohttp.ClientError):
            while True:
                await rig.post("/nowhere")
                await asyncio.sleep(0.01)
        go_on.set()

    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(force_close=True)) as http:
        async with gateway_process(settings, tmp_path / "log") as url:
            rig = Rig(url, None, settings.traces, http, None)
            await rig.post("/weights", {"adapter": adapter(tmp_path / "1"), "version": 1})
            assert len(server.backend.loaded) == 2 and len(server.adapters) == 1
            server.backend.script = [[5, go_on := asyncio.Event(), 2], [5, go_on, 2]]
            calls = asyncio.gather(
                *(rig.post(f"/e/{name}/v1/chat/completions", HELLO) for name in (OF_FIRST, OF_SECOND))
            )
            await until(lambda: server.backend.running == 2)
            releasing = asyncio.create_task(go_on_once_the_port_has_closed())
        await releasing
        assert [status for status, _ in await calls] == [200, 200]
    assert [rig.trace(name).calls[0].weight_version for name in (OF_FIRST, OF_SECOND)] == [1, 1]
    assert len(list((settings.traces / "calls").iterdir())) == 2  # from each worker's journal
    assert not server.adapters and not (tmp_path / "log").read_text()


async def test_when_a_worker_is_killed_no_cut_reply_looks_whole_and_the_gateway_stops(server, tmp_path):
    flags = ["--model", MODEL, "--engine", f"http://127.0.0.1:{server.port}", "--port", "0", "--workers", "2"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    process = await asyncio.create_subprocess_exec(*ROLLTAP, "serve", *flags, "--traces", tmp_path, **pipes)
    try:
        url = next(word for word in (await process.stdout.readline()).decode().split() if word.startswith("http"))
        url = url.replace("/v1,", f"/e/{OF_SECOND}/v1/chat/completions")
        [second] = psutil.Process(process.pid).children()
        async with aiohttp.ClientSession() as http:
            async with http.post(url, json=HELLO) as whole:
                assert whole.status == 200
            server.backend.script = [[5, asyncio.Event()]]
            second.suspend()  # so that the first worker takes the connection, and relays
            async with aiohttp.ClientSession() as other:
                async with other.get(url) as response:
                    assert response.status == 405
                second.resume()
                async with other.post(url, json=HELLO | {"stream": True}) as cut:
                    await cut.content.readany()
                    second.kill()
                    with pytest.raises(aiohttp.ClientPayloadError):
                        await cut.read()
        _, errors = await asyncio.wait_for(process.communicate(), 60)
    finally:
        with suppress(ProcessLookupError):
            process.terminate()
    assert process.returncode == 1 and b"worker 1 of the gateway was killed by signal 9" in errors
    assert [call.status for call in TraceReader(tmp_path).read([OF_SECOND])[0].calls] == ["delivered"]
