"""Train SmolLM2-135M on two FSDP2 ranks, each under its own torchrun in its own network namespace. It needs root.

python benchmarks/training/fsdp.py [gradient] [adapter] [full]

`gradient` compares one update with that of a process that shards nothing, and counts the bytes of tensors that rank 0
then holds. `adapter` and `full` each run `rolltap train`, kill rank 1 after the first step, and resume. The result is
compared with one process's unbroken training on the same episodes.

Gradients are compared by Adam's first moment, which is their running mean.
"""

import gc
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil
import torch
from safetensors.torch import load_file

from figures import record, row, table
from rolltap.gateway.engines.embedded.models import load_text_model
from rolltap.orchestrator.config import Config, load_config
from rolltap.traces.store.reader import TraceReader
from rolltap.traces.types import Sample
from rolltap.trainer.advantages import Batch, TrainingSample, build_batch
from rolltap.trainer.algorithms import PPO_CLIP
from rolltap.trainer.backends.fsdp import FsdpBackend, follow
from rolltap.trainer.backends.ranks import joined
from rolltap.trainer.backends.shards import local
from rolltap.trainer.backends.trl_trainer import EpisodeTrainer, load_policy

ADDRESSES = ("10.77.0.1", "10.77.0.2")
INTERFACE = "ranks"
LEARNING_RATES = {"adapter": 4e-4, "full": 1e-5}
STEPS = 3
SHORT = [f"train.steps={STEPS}", "tasks.validation=0", "tasks.heldout=4", "rollout.tasks_per_step=4"]
MAX_ERROR = 1e-3
MAX_SHARE = 0.55

Figures = dict[str, float]


def settings(weights: str) -> list[str]:
    return ["model.device=cpu", f"train.weights={weights}", f"train.learning_rate={LEARNING_RATES[weights]}"]


def gradient_config(weights: str) -> Config:
    return load_config("smoke", [*settings(weights), "train.micro_batch_tokens=96"])


def random_batch() -> Batch:
    """One group with a long prompt, and three with short ones, so that the ranks' passes differ."""
    rng = random.Random(0)
    rows = []
    for prompt_tokens in (120, 20, 20, 20):
        prompt = rng.choices(range(100, 5000), k=prompt_tokens)
        for _ in range(3):
            ids = (*prompt, *rng.choices(range(100, 5000), k=10))
            mask = (0,) * prompt_tokens + (1,) * 10
            rows.append(TrainingSample(Sample(str(len(rows)), ids, mask, ()), rng.uniform(-1, 1)))
    return Batch(rows, [], tokens=10 * len(rows), groups=4, tied_groups=0)


@contextmanager
def two_machines() -> Iterator[list[str]]:
    """Make two network namespaces, with nothing but a cable between them."""

    def ip(*words: str) -> None:
        subprocess.run(["ip", *words], check=True)

    names = [f"rolltap-{os.getpid()}-{rank}" for rank in range(2)]
    with ExitStack() as stack:
        for name in names:
            ip("netns", "add", name)
            stack.callback(ip, "netns", "delete", name)
        ip("-n", names[0], "link", "add", INTERFACE, "type", "veth", "peer", "name", INTERFACE, "netns", names[1])
        for name, address in zip(names, ADDRESSES, strict=True):
            ip("-n", name, "address", "add", f"{address}/24", "dev", INTERFACE)
            ip("-n", name, "link", "set", INTERFACE, "up")
            ip("-n", name, "link", "set", "lo", "up")
        yield names


@contextmanager
def launched(machines: Sequence[str], folder: Path, *program: str) -> Iterator[list[psutil.Popen]]:
    environment = os.environ | {"GLOO_SOCKET_IFNAME": INTERFACE, "HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"}
    launchers = []
    try:
        for rank, machine in enumerate(machines):
            torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", f"--node-rank={rank}"]
            command = ["ip", "netns", "exec", machine, *torchrun, f"--master-addr={ADDRESSES[0]}", *program]
            with (folder / f"rank-{rank}.log").open("w") as log:
                launchers.append(psutil.Popen(command, cwd=folder, env=environment, stdout=log, stderr=log))
        yield launchers
    finally:
        for launcher in launchers:
            with suppress(psutil.NoSuchProcess):
                for process in [*launcher.children(recursive=True), launcher]:
                    process.kill()


def logs(folder: Path) -> str:
    return "\n".join(f"{log.name}:\n{log.read_text()[-4000:]}" for log in sorted(folder.glob("rank-*.log")))


def run_to_the_end(machines: Sequence[str], folder: Path, *program: str) -> None:
    with launched(machines, folder, *program) as launchers:
        if any(launcher.wait() for launcher in launchers):
            sys.exit(logs(folder))


def tensor_bytes() -> int:
    """Count the storage of every tensor in this process, so that a whole copy that was left behind would show."""
    gc.collect()
    storages = [local(each).untyped_storage() for each in gc.get_objects() if issubclass(type(each), torch.Tensor)]
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages if storage.device.type == "cpu"}.values())


def unsharded(config: Config, batches: Sequence[Batch], folder: Path) -> int:
    """Train in this process, and save the optimiser's state. Returns the bytes that are then held."""
    is_full = config.train.weights == "full"
    model = load_text_model(config.model.name, torch.float32) if is_full else load_policy(config)
    trainer = EpisodeTrainer(config, model, folder)
    for batch in batches:
        trainer.step(batch)
    trainer.save_state(folder / "optimiser")
    return tensor_bytes()


def gradient_error(ours: Path, theirs: Path) -> float:
    """Return the norm of the difference between two checkpoints' first moments, over the norm of one."""
    moments, expected = (load_file(folder / "optimiser/optimiser.safetensors") for folder in (ours, theirs))
    names = [name for name in expected if name.endswith("/exp_avg")]
    errors = torch.stack([(moments[name] - expected[name]).norm() for name in names])
    return float(errors.norm() / torch.stack([expected[name].norm() for name in names]).norm())


def one_update_on_each_rank() -> None:
    with joined("cpu") as ranks:
        if ranks.rank > 0:
            follow(ranks)
            return
        for weights in LEARNING_RATES:
            folder = Path(f"two-{weights}")
            folder.mkdir()
            backend = FsdpBackend(gradient_config(weights), folder, None, ranks)
            backend.step(random_batch(), PPO_CLIP)
            (folder / "bytes").write_text(str(tensor_bytes()))
            backend.save(folder, optimiser=True)
            del backend


def gradient(machines: Sequence[str], folder: Path) -> Figures:
    held = {
        weights: unsharded(gradient_config(weights), [random_batch()], folder / f"one-{weights}")
        for weights in LEARNING_RATES
    }
    run_to_the_end(machines, folder, str(Path(__file__).absolute()))
    figures = {}
    table("weights", "gradient's relative error", "MB in one process", "MB on rank 0")
    for weights, alone in held.items():
        error = gradient_error(folder / f"two-{weights}", folder / f"one-{weights}")
        sharded = int((folder / f"two-{weights}/bytes").read_text())
        row(weights, f"{error:.1e}", round(alone / 1e6), round(sharded / 1e6))
        assert error < MAX_ERROR and sharded / alone < MAX_SHARE
        figures[f"fsdp_{weights}_share"] = sharded / alone
    return figures


def lines(path: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in path.read_text().splitlines()]


def committed_step(run: Path) -> int:
    return json.loads((run / "state.json").read_text())["step"] if (run / "state.json").exists() else 0


def kill_and_resume(machines: Sequence[str], folder: Path, weights: str) -> None:
    run = folder / "runs" / "smoke"
    program = ["-m", "rolltap", "train", "smoke", *settings(weights), *SHORT]
    with launched(machines, folder, *program) as (first, second):
        while not committed_step(run):
            if first.poll() is not None or second.poll() is not None:
                sys.exit(logs(folder))
            time.sleep(0.1)
        [rank_1] = second.children()
        rank_1.kill()
        assert first.wait() and "rank 0 lost another rank" in (folder / "rank-0.log").read_text(), logs(folder)
    stopped_at = committed_step(run)
    run_to_the_end(machines, folder, *program)
    assert 0 < stopped_at < STEPS == committed_step(run), logs(folder)

    table(f"{weights}: step", "reward", "gradient norm", "log-probability gap", "seconds")
    for step in lines(run / "metrics.jsonl"):
        row(step["step"], step["reward"], step["gradient_norm"], f"{step['logprob_gap']:.1e}", step["seconds"])
        assert step["logprob_gap"] < 1e-3, "the engine does not have the weights that were trained"
    reader = TraceReader(run / "traces")
    batches = [build_batch(reader.read(step["episodes"])) for step in lines(run / "trained.jsonl")]
    unsharded(load_config(str(run / "config.toml")), batches, folder / "unbroken")
    error = gradient_error(run / f"checkpoints/step-{STEPS}", folder / "unbroken")
    print(f"\nresumed from step {stopped_at}. Relative error against one unbroken process: {error:.1e}")
    assert error < 10 * MAX_ERROR


def main() -> None:
    parts = sys.argv[1:] or ["gradient", *LEARNING_RATES]
    if unknown := set(parts) - {"gradient", *LEARNING_RATES}:
        sys.exit(f"there is no part {min(unknown)}. The parts are gradient, adapter and full.")
    if os.geteuid() != 0:
        sys.exit("making network namespaces needs root")
    load_text_model(load_config("smoke").model.name, torch.bfloat16)  # the ranks have no network to download it from
    with two_machines() as machines:
        for part in parts:
            with tempfile.TemporaryDirectory() as folder:
                if part == "gradient":
                    record(gradient(machines, Path(folder)))
                else:
                    kill_and_resume(machines, Path(folder), part)


if __name__ == "__main__":
    if "LOCAL_RANK" in os.environ:
        one_update_on_each_rank()
    else:
        main()
