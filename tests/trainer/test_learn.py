"""`rolltap learn` as a process, on a tiny random model with a real tokenizer."""

import json
import os
import re
import signal
import subprocess
import time
from collections import Counter
from contextlib import contextmanager
from itertools import count

import httpx
import psutil
import pytest

import tiny_runs
from processes import ROLLTAP
from rolltap.core.errors import RolltapError
from rolltap.gateway.versions.record import read_versions
from rolltap.orchestrator.config import Config
from rolltap.traces.store.reader import TraceReader
from rolltap.trainer.learning.start import learn

CONFIG = """
model.name = "model"
tasks = {source = "tasks.jsonl", reward = "reward.py:score"}
agent.answer_only = true
rollout = {tasks_per_step = 2, group_size = 2, max_tokens = 2}
train = {learning_rate = 1e-2, lora_rank = 2, validate_every = 1}
learn = {canary_share = 0.5, canary_tasks = 1, idle_seconds = 2, engines = 2}
guards.collapse = false
"""
# Every version ties on validation. Traffic is scored only if it was opened with a `worth`.
REWARD = "def score(attempt):\n    return attempt.data['worth']\n"
RESERVED = "This is kept for validation."


class Client:
    def __init__(self, process, folder):
        self.process = process
        self.run = folder / "runs" / "tiny-learn"
        self.said = folder / "said.log"
        self.numbers = count()
        self.until(lambda: "serving version" in self.said.read_text())
        self.http = httpx.Client(base_url=re.search(r"http://[\d.:]+", self.said.read_text())[0], trust_env=False)
        self.scorer = {"Authorization": f"Bearer {(self.run / 'score.key').read_text()}"}

    def until(self, condition, meanwhile=lambda: None):
        deadline = time.monotonic() + 300
        while not condition():
            assert self.process.poll() is None and time.monotonic() < deadline, self.said.read_text()
            meanwhile()
            time.sleep(0.2)

    def ask(self, text=None, episode=None):
        messages = [{"role": "user", "content": text or f"Task {next(self.numbers)}"}]
        body = {"model": "any", "messages": messages, "max_tokens": 3, "temperature": 0}
        reply = self.http.post("/v1/chat/completions", json=body, headers={"X-Episode-Id": episode} if episode else {})
        return reply.raise_for_status().headers["X-Episode-Id"]

    def scored(self, text=None):
        episode = self.ask(text)
        body = {"value": next(self.numbers) % 3}
        self.http.post(f"/episodes/{episode}/scores", json=body, headers=self.scorer).raise_for_status()
        return episode

    def version_of(self, episode):
        return {call.weight_version for call in TraceReader(self.run).read([episode])[0].calls}

    @property
    def versions(self):
        return read_versions(self.run)

    @property
    def trained(self):
        path = self.run / "trained.jsonl"
        lines = path.read_text().split("\n")[:-1] if path.exists() else []
        return Counter(episode for line in lines for episode in json.loads(line)["episodes"])


@contextmanager
def learning(folder, *overrides):
    command = [*ROLLTAP, "learn", "tiny.toml", "--port=0", *overrides]
    with (
        (folder / "said.log").open("w") as log,
        subprocess.Popen(command, cwd=folder, stdout=log, stderr=log) as process,
    ):
        try:
            yield Client(process, folder)
        finally:
            process.terminate()


@pytest.mark.model
def test_it_learns_from_its_traffic_resumes_after_a_kill_and_is_rolled_back(tiny_model, tmp_path, cli):
    tiny_runs.prepare(tmp_path, tiny_model)
    (tmp_path / "tiny.toml").write_text(CONFIG)
    (tmp_path / "reward.py").write_text(REWARD)
    (tmp_path / "tasks.jsonl").write_text(json.dumps({"instruction": RESERVED, "worth": 1, "split": "validation"}))

    with learning(tmp_path) as client:
        oldest, reserved = client.ask(), client.scored(RESERVED)
        assert client.http.post(f"/episodes/{oldest}/scores", json={"value": 1}).status_code == 401
        client.until(lambda: client.versions.serving.number > 0, meanwhile=client.scored)
        niceness = sorted(process.nice() for process in psutil.Process(client.process.pid).children())
        assert niceness[0] == os.nice(0) < niceness[-1] == psutil.Process(client.process.pid).nice()
        last = client.scored()
        client.process.send_signal(signal.SIGKILL)
        client.process.wait()
        left = client.versions

    steps = json.loads((client.run / "state.json").read_text())["step"]
    with learning(tmp_path) as client:
        assert f"serving version {left.serving.number} " in client.said.read_text()
        opened = client.http.post("/episodes", json={"metadata": {"worth": 2}}, headers=client.scorer).json()
        verified = client.ask(episode=opened["episode_id"])
        client.until(lambda: TraceReader(client.run).read([verified])[0].scores)
        client.until(lambda: verified in client.trained, meanwhile=client.scored)
        assert client.version_of(client.ask(episode=oldest)) == {0} and client.version_of(last)

        assert "version 0 gets all new episodes" in cli("rollback", client.run, "--to", 0).stdout
        client.until(lambda: client.versions.restart_version == 0 < client.versions.restart_step)
        client.until(lambda: client.version_of(client.ask()) == {0})
    assert client.process.returncode == 0

    assert set(client.trained.values()) == {1} and {reserved, oldest}.isdisjoint(client.trained)
    assert client.versions.traffic["are of validation or held-out tasks"] == 1
    metrics = tiny_runs.lines(client.run / "metrics.jsonl")
    (client.run / "metrics.jsonl").write_text("damaged\n")
    with learning(tmp_path) as client:
        client.until(lambda: client.versions.stopped)
        assert "metrics.jsonl is damaged" in client.versions.stopped and client.version_of(client.ask()) == {0}
    assert len(metrics) > steps and metrics[0]["logprob_gap"] < 1e-4 and metrics[0]["gradient_norm"] > 0


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({}, "tasks: a version is served only after validation"),
        ({"tasks": {"validation": 0}}, "no task falls in the validation split"),
        ({"tasks": {}, "train": {"weights": "full"}}, "train.weights: `rolltap learn` cannot take this"),
        ({"tasks": {}, "confession": {"enabled": True}}, "confession.enabled: `rolltap learn` cannot take this"),
    ],
)
def test_a_config_that_it_cannot_honour_is_refused_before_any_folder_is_made(tmp_path, settings, cause):
    with pytest.raises(RolltapError, match=cause):
        learn(Config(name="x", runs=tmp_path / "runs", model={"name": "m"}, **settings), "127.0.0.1", 0, fresh=False)
    assert not (tmp_path / "runs").exists()


def test_an_agents_key_must_differ_from_the_score_key(monkeypatch):
    monkeypatch.setenv("ROLLTAP_AGENT_KEY", "same")
    monkeypatch.setenv("ROLLTAP_SCORE_KEY", "same")
    with pytest.raises(RolltapError, match="agents could score themselves"):
        learn(Config(name="x", model={"name": "m"}, tasks={}), "127.0.0.1", 0, fresh=False)
