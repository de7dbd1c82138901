"""Short real trainings: the model, the gateway, the sandbox and TRL."""

import json
import re
import shlex
import signal
import subprocess
import time

import openai
import psutil
import pytest

from processes import ROLLTAP, serving
from rolltap.traces.store.reader import TraceReader

pytestmark = pytest.mark.model


def outputs(folder):
    metrics = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    return json.loads((folder / "report.json").read_text()), metrics


def test_a_training_moves_the_weights_publishes_them_and_reports(smoke_run, cli, tmp_path):
    folder, said = smoke_run
    report, metrics = outputs(folder)
    assert report["heldout"]["n"] == 9
    assert f"held-out, after:  {report['heldout']['after']:.1%}" in said
    assert (folder / "curve.png").read_bytes().startswith(b"\x89PNG")
    assert [step["step"] for step in metrics] == [1, 2]
    assert metrics[0]["gradient_norm"] > 0
    for step in metrics:  # at step 2, the gap is small only if the engine has the weights of step 1
        assert step["logprob_gap"] < 0.001 < step["entropy"]
        assert step["tied_groups"] <= step["groups"] == 6

    traces = list(TraceReader(folder / "traces"))
    places = [(json.loads(trace.episode.metadata), call) for trace in traces for call in trace.calls]
    versions = {(place["phase"], place["step"], call.weight_version) for place, call in places}
    assert {v[1:] for v in versions if v[0] == "train"} == {(1, 0), (2, 1)}
    assert {v[2] for v in versions if v[0] == "heldout"} == {0, report["kept_step"]}
    assert "0 problems" in cli("traces", "check", folder / "traces").stdout

    # The printed command serves the model that was measured.
    call = traces[-1].calls[0]
    with serving(
        *shlex.split(re.search(r"serve:  (.*)", said)[1])[2:], "--traces", tmp_path, cwd=folder.parents[1]
    ) as (_, url):
        messages = [{"role": message.role, "content": message.content} for message in call.messages]
        with openai.OpenAI(base_url=f"{url}/v1", api_key="none") as client:
            client.chat.completions.create(model="any", messages=messages, temperature=0, stop="\n", max_tokens=20)
    [served] = TraceReader(tmp_path).find(None).calls
    assert served.logprobs == pytest.approx(call.logprobs, abs=1e-3)


def test_sigterm_ends_a_background_run_and_its_gateway(tmp_path):
    with subprocess.Popen(
        [*ROLLTAP, "eval", "cpu"],
        cwd=tmp_path,
        stdout=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_IGN),  # as a shell starts one
    ) as process:
        assert any(line.startswith("engine:") for line in process.stdout)
        time.sleep(1)
        children = psutil.Process(process.pid).children()
        process.terminate()
        assert process.wait(60) != 0
    assert children
    assert not psutil.wait_procs(children, 30)[1]
    assert not (tmp_path / "runs" / "cpu-eval" / "report.json").exists()
