"""The viewer's server: what it refuses, and that it only reads."""

import asyncio
import json
import os
import subprocess
import sys

import aiohttp
import psutil
import pytest

from folders import played, viewing_all, write
from rolltap.orchestrator.config import load_config
from rolltap.orchestrator.folder import claim_folder
from rolltap.viewer.library import Library
from rolltap.viewer.runs import Run, find_runs
from rolltap.viewer.server import viewing

ASK_AS_NOBODY = """import encodings.idna, http.client, os, sys
os.setuid(65534)
connection = http.client.HTTPConnection(sys.argv[1])
connection.request("GET", "/api/episode?run=t&id=e")
print(connection.getresponse().status)"""


def state(folder):
    return {path: (path.stat().st_mtime_ns, path.stat().st_size) for path in [folder, *folder.rglob("*")]}


@pytest.mark.skipif(sys.platform != "linux" or os.geteuid() != 0, reason="needs root on Linux, to be another user")
@pytest.mark.parametrize(("any_user", "status"), [(False, 403), (True, 200)])
async def test_another_user_reads_no_trace_unless_let_in(tmp_path, any_user, status):
    with Library([await write(tmp_path / "t", played("e"))]) as library:
        async with viewing(library, any_user=any_user) as url:
            asking = [sys.executable, "-c", ASK_AS_NOBODY, url.removeprefix("http://")]
            assert int(await asyncio.to_thread(subprocess.check_output, asking)) == status


async def test_it_listens_on_loopback_answers_only_get_to_its_own_name_and_writes_nothing(tmp_path):
    await write(tmp_path / "a b&c", played("e", 0, group_id="g"))
    (tmp_path / "secret.js").write_text("mine")
    before, run = state(tmp_path), {"run": "a b&c"}
    async with viewing_all(tmp_path) as url, aiohttp.ClientSession(url) as http:
        port = int(url.rpartition(":")[2])
        assert [own.laddr.ip for own in psutil.Process().net_connections() if own.laddr.port == port] == ["127.0.0.1"]
        for view, query in [
            ("runs", {}),
            ("run", {}),
            ("failures", {}),
            ("changes", {}),
            ("agent", {}),
            ("group", {"id": "g"}),
            ("tokens", {"id": "e"}),
        ]:
            assert (await http.get(f"/api/{view}", params=run | query)).status == 200
        assert "default-src 'self'" in (await http.get("/")).headers["Content-Security-Policy"]
        assert (await http.get("/api/runs", headers={"Host": "localhost:9000"})).status == 200  # as through ssh
        assert (await http.get("/api/runs", headers={"Host": "localhost.example.com"})).status == 403
        assert [(await http.request(method, "/api/runs")).status for method in ("POST", "PUT", "DELETE")] == [405] * 3
        assert [(await http.get(path)).status for path in ("/secret.js", "/..%2Fserver.py", "/api/close")] == [404] * 3
        for view, query, status, error in [
            ("episodes", {"run": str(tmp_path / "a b&c")}, 404, "there is no run"),
            ("episode", {"id": "x"}, 404, "there is no episode x"),
            ("episodes", {"sort": "1; DROP TABLE work"}, 400, "sort: "),
            ("episodes", {"batch": "heldout:7"}, 400, "no evaluation 'heldout:7'"),
            ("episodes", {"page": "0"}, 400, "page: "),
            ("episodes", {"min_reward": "x"}, 400, "min_reward: "),
        ]:
            response = await http.get(f"/api/{view}", params=run | query)
            assert response.status == status and error in (await response.json())["error"]
    assert state(tmp_path) == before


def test_runs_are_found_by_any_of_their_folders_and_alike_names_stay_apart(tmp_path):
    for name in (
        "x/one/traces/calls",
        "x/two/calls",
        "x/notes",
        "y/one/traces",
        "z/a/traces",
        "z/a.1/traces",
        "z/a.b/traces",
    ):
        (tmp_path / name).mkdir(parents=True)
    assert find_runs([tmp_path / "x", tmp_path / "x/one/traces"]) == {
        "one": tmp_path / "x/one",
        "two": tmp_path / "x/two",
    }
    assert list(find_runs([tmp_path / "z/a"])) == ["a", "a.1"]
    assert list(find_runs([tmp_path / "x", tmp_path / "y"])) == [
        str(tmp_path / "x/one"),
        "two",
        str(tmp_path / "y/one"),
    ]


def test_a_runs_damaged_files_are_named_and_a_line_being_written_is_not(tmp_path):
    rows = [json.dumps({"step": step, "reward": value}) for step, value in enumerate([0.5, None, float("nan"), "x", 1])]
    (tmp_path / "metrics.jsonl").write_text("\ufeff" + "\r\n".join([*rows, "", "[]", '{"step": 9, "rew']))
    (tmp_path / "config.toml").write_text('[agent.env]\nKEY = "private"')
    (tmp_path / "report.json").write_text("{")
    run = Run(tmp_path)
    assert (run.curves()["reward"], run.settings()) == ([(0, 0.5), (4, 1)], {"agent.env": '["KEY"]'})
    assert [path.name for path in run.problems] == ["report.json"]


def test_a_run_that_nothing_is_running_is_stopped(tmp_path):
    config = load_config("smoke")
    with claim_folder(tmp_path, config, resume=False):
        (tmp_path / "state.json").write_text('{"step": 1}')
        assert Run(tmp_path).headline()["progress"] == "running"
    assert Run(tmp_path).headline()["progress"] == "stopped"
    (tmp_path / "report.json").write_text('{"seconds": 5}')
    assert Run(tmp_path).headline()["progress"] == "finished"


async def test_two_searches_that_take_turns_both_end_with_all_their_episodes(tmp_path):
    for number in range(6):
        await write(tmp_path, played(f"e{number}", asked="red" if number else "blue"))
    async with viewing_all(tmp_path) as url, aiohttp.ClientSession(url) as http:

        async def count(text):
            answer = {"more": True}
            while answer["more"]:
                query = {"run": tmp_path.name, "search": text, "fill": 1}
                answer = await (await http.get("/api/episodes", params=query)).json()
            return answer["total"]["episodes"]

        assert await asyncio.gather(count("red"), count("blue")) == [5, 1]


def test_a_wrong_folder_is_refused(cli):
    assert "is not a folder" in cli("view", "nowhere", ok=False).stderr
