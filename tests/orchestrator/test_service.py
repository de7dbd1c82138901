"""The rollout service through its public client: real gateway, sandbox and verifiers, on a scripted engine."""

import asyncio
import re
import socket
import subprocess
import sys
from asyncio import to_thread
from functools import partial

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

import scripted
from processes import ROLLTAP
from rolltap import RolloutClient, RolltapError
from rolltap.gateway.engines.base import EngineError, Tokens
from rolltap.harness.agents.shell import ShellAgent
from rolltap.harness.gateway_client import GatewayClient
from rolltap.harness.rollout import Rollouts
from rolltap.harness.tasks.base import Task
from rolltap.orchestrator.collector import Collector
from rolltap.orchestrator.config import load_config
from rolltap.orchestrator.service.jobs import Bounds
from rolltap.orchestrator.service.serve import listening
from rolltap.traces.phases import Phase
from rolltap.traces.store.reader import TraceReader
from rolltap.verifiers.final_state import FinalState
from scripted import until

KEY = "the-key"
TASKS = {
    "train": [Task("touch", "Make a.", verifiers=(FinalState({"a": ""}),))],
    "heldout": [Task("unseen", "Make b.", verifiers=(FinalState({"b": ""}),), split="heldout")],
}


@pytest.fixture
def key():
    return KEY


@pytest.fixture
async def url(rig, sandbox, key):
    config = load_config("smoke", ["agent.max_turns=1", "rollout.group_size=2"])
    rollouts = Rollouts(GatewayClient(rig.http, rig.url, "none"), ShellAgent(config.agent), sandbox, 4)
    episodes = Collector(config, rollouts, TraceReader(rig.folder))
    bounds = Bounds(running_episodes=3, running_bytes=10_000, kept_episodes=3, callback_pauses=(0, 0))
    async with listening(episodes, TASKS, socket.create_server(("127.0.0.1", 0)), key, bounds) as url:
        yield url


@pytest.fixture
def client(url):
    return RolloutClient(url, key=KEY)


async def played(client, task="touch", **options):
    job = await to_thread(client.wait, await to_thread(client.submit, task, **options))
    return job, await to_thread(client.episodes, job.job_id)


async def test_a_job_gives_what_was_sampled_with_its_reward_and_weight_version(rig, client):
    ids = [*rig.ids("touch a"), min(rig.gateway.codec.stop_ids)]
    rig.engine.script = [[Tokens(ids, [-0.5] * len(ids), 7)], "ls", [EngineError("on fire")]]
    job, episodes = await played(client, group_size=3, temperature=0.3, max_tokens=9)
    assert (job.status, job.finished) == ("done", 3)
    assert await to_thread(client.tasks) == {"train": ["touch"], "heldout": ["unseen"]}
    by_reward = {episode.reward: episode for episode in episodes}
    assert (by_reward[0].status, by_reward[None].status, by_reward[None].detail) == ("done", "error", "on fire")
    [sample], (asked, _) = by_reward[1].samples, rig.engine.seen[0]
    assert (asked.temperature, asked.max_tokens) == (0.3, 9)
    assert sample.input_ids == (*asked.prompt_ids, *ids)
    assert sample.loss_mask == (0,) * len(asked.prompt_ids) + (1,) * len(ids)
    assert (sample.logprobs, sample.weight_versions) == (tuple(-0.5 * bit for bit in sample.loss_mask), (7,))


async def test_an_inline_task_is_scored_and_its_callback_is_tried_again(rig, client):
    heard = []

    async def hear(request):
        heard.append(await request.json())
        return web.Response(status=500 if len(heard) == 1 else 204)

    (app := web.Application()).router.add_post("/", hear)
    rig.engine.default = "echo 'def one(): return 1' > solution.py"
    async with TestServer(app) as server:
        row = {"instruction": "Write one().", "asserts": ["assert one() == 1"]}
        job, episodes = await played(client, row, callback=str(server.make_url("/")))
        await until(lambda: len(heard) == 2)
    assert [episode.reward for episode in episodes] == [1, 1]
    assert (heard[1]["job_id"], heard[1]["status"]) == (job.job_id, "done")


async def test_a_full_service_refuses_and_cancelling_keeps_what_had_finished(rig, client):
    rig.engine.script, rig.engine.default = ["touch a"], [asyncio.Event()]
    job_id = await to_thread(client.submit, "touch")
    while not (job := await to_thread(client.wait, job_id, seconds=0.05)).finished:
        assert job.status == "running"
    for task, size in (("touch", 2), ({"instruction": "x" * 10_000, "expected_answer": "x"}, 1)):
        with pytest.raises(RolltapError, match="429: the service is full"):
            await to_thread(client.submit, task, group_size=size)
    assert (await to_thread(client.cancel, job_id)).status == "cancelled"
    assert [episode.reward for episode in await to_thread(client.episodes, job_id)] == [1]
    assert sorted(trace.episode.status for trace in TraceReader(rig.folder)) == ["done", "error"]

    rig.engine.default = "done"
    await played(client)
    with pytest.raises(RolltapError, match="404: there is no job"):
        await to_thread(client.episodes, job_id)


async def test_an_adapter_reaches_the_engine(rig, client, tmp_path):
    loaded = []

    async def load_adapter(path, version):
        loaded.append((path, version))

    rig.engine.load_adapter = load_adapter
    with pytest.raises(RolltapError, match=r"400: .* holds no adapter_config\.json"):
        await to_thread(client.publish, tmp_path, 3)
    (tmp_path / "adapter_config.json").write_text("{}")
    await to_thread(client.publish, tmp_path, 4)
    assert loaded == [(tmp_path, 4)]


async def test_a_bad_request_is_refused_by_name_and_starts_nothing(rig, url, client):
    for call, message in [
        (partial(client.submit, "absent"), "400: task: the config has no task 'absent'"),
        (partial(client.submit, "touch", group_size=0), "400: .*group_size"),
        (partial(client.submit, "touch", callback="file:///x"), "400: callback"),
        (partial(client.submit, {"instruction": "Go."}), "400: .*has no verifier"),
        (partial(client.submit, {"instruction": "Go.", "image": "./x"}), "400: the inline task: image"),
        (partial(client.submit, {"FAIL_TO_PASS": []}), "400: the inline task: FAIL_TO_PASS"),
        (partial(client.submit, {"instruction": "Go.", "files": {"../x": ""}}), "400: .*not a path inside"),
        (partial(client.submit, {"instruction": "x" * (5 << 20)}), "413|did not answer"),
        (RolloutClient(url, key="wrong").tasks, "401"),
    ]:
        with pytest.raises(RolltapError, match=message):
            await to_thread(call)
    headers = {"Authorization": f"Bearer {KEY}", "Origin": "http://localhost"}
    async with rig.http.post(f"{url}/jobs", json={"task": "touch"}, headers=headers) as response:
        assert response.status == 403
    assert not TraceReader(rig.folder).episode_ids()


def test_the_command_serves_a_client_without_torch_and_stops_cleanly(cli, tmp_path, monkeypatch):
    monkeypatch.delenv("ROLLTAP_ADMIN_KEY", raising=False)
    assert "set ROLLTAP_ADMIN_KEY" in cli("service", "smoke", "--host", "0.0.0.0", ok=False).stderr
    command = [*ROLLTAP, "service", "smoke", f"engine.kind={scripted.__file__}:open_engine", "--port", "0"]
    use = """import rolltap, sys
client = rolltap.RolloutClient(sys.argv[1])
job = client.wait(client.submit(client.tasks()["train"][0], group_size=1))
print(job.status, [episode.reward for episode in client.episodes(job.job_id)], {"torch", "pyarrow"} & {*sys.modules})
"""
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True) as process:
        try:
            url = next(found[1] for line in process.stdout if (found := re.search(r"rollouts at (\S+);", line)))
            assert subprocess.check_output([sys.executable, "-c", use, url], text=True) == "done [0.0] set()\n"
        finally:
            process.terminate()
    assert process.returncode == 0


@pytest.mark.parametrize("key", [None])
@pytest.mark.parametrize(("host", "status"), [("localhost:1", 200), ("page.example", 403), ("[::2]:80", 403)])
async def test_a_keyless_service_answers_only_to_loopbacks_names(rig, url, host, status):
    async with rig.http.get(f"{url}/tasks", headers={"Host": host}) as response:
        assert response.status == status


async def test_a_job_on_a_held_out_task_is_recorded_as_evaluation(rig, client):
    for task in ("touch", "unseen"):
        await played(client, task, group_size=1)
    episodes = [trace.episode for trace in TraceReader(rig.folder)]
    assert {e.task_id: Phase.of(e).is_evaluation for e in episodes} == {"touch": False, "unseen": True}
