"""Ray workers, and traces in an S3 store. The cases that start either run in a network of their own."""

import subprocess
import sys
from pathlib import Path

import pytest

from ray_nodes import OFFLINE, offline_env
from rolltap.core.errors import RolltapError
from rolltap.orchestrator.collector import collector
from rolltap.orchestrator.config import load_config
from rolltap.orchestrator.run import Run


def test_on_a_real_cluster_and_store(codec_for, tmp_path):
    try:
        subprocess.run([*OFFLINE, "true"], check=True, capture_output=True)
    except (OSError, subprocess.CalledProcessError):
        pytest.skip("bubblewrap cannot make a network namespace here")
    codec_for("smollm2")  # fetched while there is a network
    cases = Path(__file__).with_name("cluster_cases.py")
    command = [
        *OFFLINE,
        sys.executable,
        "-m",
        "pytest",
        "-x",
        "-p",
        "no:cacheprovider",
        f"--basetemp={tmp_path}",
        cases,
    ]
    result = subprocess.run(command, env=offline_env(), capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("cluster.address=ray://127.0.0.1:10001", "expected auto, or the Ray head's HOST:PORT"),
        ("cluster.address=127.0.0.1:99999", "expected auto"),
        ("cluster.gateway_host=0.0.0.0", "name one address"),
        ("cluster.traces=gs://bucket", "expected a folder, or s3://"),
        ("cluster.traces=s3://id:secret@bucket", "give the keys in AWS_ACCESS_KEY_ID"),
    ],
)
def test_a_bad_setting_is_named(override, message):
    with pytest.raises(RolltapError, match=f"{override.partition('=')[0]}: .*{message}"):
        load_config("smoke", [override])


async def test_without_ray_the_error_gives_the_command_that_installs_it(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    config = load_config("smoke", ["cluster.address=127.0.0.1:6379"])
    with pytest.raises(RolltapError, match=r"pip install '\.\[ray\]'"):
        await collector(Run(config, tmp_path, {}, None, None, reserved=None), config.engine).__aenter__()
