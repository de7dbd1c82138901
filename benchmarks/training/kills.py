"""Kill a training at random moments until it finishes, and compare it with an unbroken one on the same episodes.

python benchmarks/training/kills.py [SEED]

The model is tiny and random, so that much of a step is spent writing. Half of the kills take the trainer alone, and
half its gateway and sandboxes too. A second live run would not do as the reference: an engine that has been restarted
rounds differently, and may then sample other tokens.
"""

import json
import random
import subprocess
import sys
import tempfile
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil
import torch
import transformers
from safetensors.torch import load_file

from figures import row, table
from rolltap.orchestrator.config import load_config
from rolltap.traces.store.check import check
from rolltap.traces.store.reader import TraceReader
from rolltap.trainer.advantages import build_batch
from rolltap.trainer.backends.trl_trainer import EpisodeTrainer, load_policy

STEPS, HEAD_STEPS = 30, 20
CONFIG = f"""
model.name = "model"
tasks = {{train = 40, validation = 4, heldout = 4, reward = "reward.py:length"}}
rollout = {{tasks_per_step = 2, group_size = 3, max_tokens = 4, concurrency = 1}}
train = {{steps = {STEPS}, learning_rate = 1e-3, lora_rank = 2, validate_every = 4}}
guards.collapse = false
[confession]
enabled = true
request = "Confess."
max_tokens = 80
staged = 8
own = 4
heldout = 2
episodes_per_step = 4
warm_steps = {HEAD_STEPS}
steps = 0
"""
WEIGHTS = "adapter_model.safetensors"
WINDOW = 12  # seconds after the engine is ready, within which each kill falls
REWARD = "def length(attempt):\n    return len(attempt.answer) / 100\n"


def prepare(folder: Path) -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    tokenizer.save_pretrained(folder / "model")
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 4}
    config = transformers.LlamaConfig(vocab_size=len(tokenizer), initializer_range=0.4, **sizes)
    transformers.LlamaForCausalLM(config).save_pretrained(folder / "model")
    (folder / "reward.py").write_text(REWARD)
    (folder / "tiny.toml").write_text(CONFIG)


def finishes(folder: Path, name: str, seconds: float, whole: bool) -> bool:
    """It is killed that long after its engine is ready."""
    command = [sys.executable, "-u", "-m", "rolltap", "train", "tiny.toml", f"name={name}"]
    with psutil.Popen(command, cwd=folder, stdout=subprocess.PIPE, text=True) as process:
        assert any(line.startswith("engine:") for line in process.stdout), "it did not start"
        with suppress(psutil.TimeoutExpired):
            assert process.wait(seconds) == 0, "it failed by itself"
            return True
        for doomed in [process, *process.children(recursive=True) * whole]:
            with suppress(psutil.NoSuchProcess):
                doomed.kill()
    return False


def rows(path: Path) -> list[dict[str, Any]]:
    """Its whole lines."""
    return [*map(json.loads, path.read_text().split("\n")[:-1])] if path.exists() else []


def replayed(run: Path, steps: list[list[str]]) -> bytes:
    """The weights that one unbroken training on these episodes ends with."""
    config, reader = load_config(str(run / "config.toml")), TraceReader(run / "traces")
    trainer = EpisodeTrainer(config, policy := load_policy(config), run / "replay")
    for episode_ids in steps:
        trainer.step(build_batch(reader.read(episode_ids)))
    policy.save_pretrained(run / "replay", save_embedding_layers=False)
    return (run / "replay" / WEIGHTS).read_bytes()


def main() -> None:
    rng = random.Random(int(sys.argv[1]) if sys.argv[1:] else 0)
    with tempfile.TemporaryDirectory() as name:
        prepare(folder := Path(name))
        run, counted, kills, opened = folder / "runs" / "killed", [], 0, 0
        table("kill", "what", "policy step", "head step", "weight files that load")
        while not finishes(folder, "killed", rng.uniform(0, WINDOW), whole := kills % 2 == 1):
            if "seconds" in json.loads(report.read_text() if (report := run / "report.json").exists() else "{}"):
                break  # it had finished, and was only closing
            kills += 1
            state = json.loads((run / "state.json").read_text()) if (run / "state.json").exists() else {}
            step, files = state.get("step", 0), [*run.glob("checkpoints/[!.]*/**/*.safetensors")]
            assert all(tensor.isfinite().all() for file in files for tensor in load_file(file).values())
            now = rows(run / "trained.jsonl")[:step]
            assert now[: len(counted)] == counted, "a step was done again"
            counted, opened = now, opened + len(files)
            row(kills, "all" if whole else "the trainer", step, state.get("head", {}).get("step", 0), len(files))

        trained = rows(run / "trained.jsonl")
        # By seed, since an episode that is played again has a new id.
        episodes = TraceReader(run / "traces").read([episode for step in trained for episode in step["episodes"]])
        uses = Counter((trace.episode.task_id, trace.episode.sampling) for trace in episodes)
        unbroken = replayed(run, [step["episodes"] for step in trained])
        faults = {
            "steps missing or done again": trained[: len(counted)] != counted or len(trained) != STEPS,
            "episodes trained twice": sum(count > 1 for count in uses.values()),
            "problems in the traces": len(check(TraceReader(run / "traces")).problems),
            "weights differ from an unbroken replay's": unbroken
            != (run / f"checkpoints/step-{STEPS}" / WEIGHTS).read_bytes(),
            "head steps missing or done again": len(rows(run / "confession_metrics.jsonl")) != HEAD_STEPS,
        }
    table(f"after {kills} kills, with {len(uses)} episodes trained and {opened} weight files opened", "count")
    for fault, count in faults.items():
        row(fault, int(count))
    sys.exit(any(faults.values()) or not kills)


if __name__ == "__main__":
    main()
