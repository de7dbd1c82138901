"""Two real processes, with the environment that `accelerate launch` gives them."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import trees
from rolltap.core.errors import RolltapError
from rolltap.trainer.backends.data_parallel import leading, leads


def test_two_ranks_train_as_one_does_and_the_follower_leaves_when_rank_0_fails(tiny_model, tmp_path):
    trees.save_with_tokenizer(tiny_model(), tmp_path)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    shared = {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
    command = [sys.executable, Path(trees.__file__).with_name("two_ranks.py"), tmp_path]
    environments = [os.environ | shared | {"RANK": rank, "LOCAL_RANK": rank, "OMP_NUM_THREADS": "1"} for rank in "01"]
    leader, follower = (subprocess.Popen(command, env=env, stderr=subprocess.PIPE, text=True) for env in environments)
    try:
        assert leader.communicate(timeout=300)[1].endswith("rank 0 ends in an error\n")
        errors = follower.communicate(timeout=60)[1]
        assert follower.returncode == 0, errors
    finally:
        leader.kill()
        follower.kill()

    together, alone = torch.load(tmp_path / "results.pt")
    assert together.pop("tokens") < 0.8 * alone.pop("tokens")
    assert alone["gradient"].norm() > 0.01
    torch.testing.assert_close(together, alone, atol=1e-4, rtol=1e-3)


def test_a_process_that_no_launcher_started_leads_alone():
    with leading() as data_parallel:
        assert leads() and data_parallel is None


def test_a_sharding_launch_is_refused_by_name(monkeypatch):
    for name, value in {"LOCAL_RANK": "0", "WORLD_SIZE": "2", "ACCELERATE_USE_FSDP": "true"}.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(RolltapError, match="FSDP"), leading():
        pass
