"""How long `rolltap verify` takes over HumanEval's references, beside the human-eval package's own command.

    bwrap --dev-bind / / --unshare-net --die-with-parent .venv/bin/python benchmarks/verify_speed.py HumanEval.jsonl.gz

Each figure is a whole command, from its start to its exit, and for rolltap that includes its sandboxes. The commands
take turns, in an order that rotates. human-eval runs with its default of 4 workers, and with the best count that a
trial finds. It has no isolation, so only the data set's own solutions are run, on a network with loopback alone.
"""

import argparse
import gzip
import json
import os
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

DEFAULT_WORKERS = 4


@dataclass(frozen=True)
class Checker:
    argv: tuple[str | Path, ...]
    results: Path
    key: str  # of a result's line, where 1 or true is a pass

    def seconds(self, samples: int) -> float:
        self.results.unlink(missing_ok=True)
        start = time.perf_counter()
        done = subprocess.run(self.argv, capture_output=True, text=True, check=False)
        seconds = time.perf_counter() - start
        if done.returncode:
            sys.exit(f"{self.argv[0]} ended with status {done.returncode}:\n{done.stderr[-2000:]}")
        passed = sum(json.loads(line)[self.key] == 1 for line in self.results.read_text().splitlines())
        if passed != samples:
            sys.exit(f"{self.argv[0]} passed {passed} of {samples} reference solutions, so its time means nothing")
        return seconds


@dataclass(frozen=True)
class Workload:
    tasks: Path
    samples: Path
    count: int

    def rolltap(self) -> Checker:
        program, out = Path(sys.executable).with_name("rolltap"), self.samples.with_suffix(".out")
        return Checker(
            (program, "verify", "--tasks", self.tasks, "--samples", self.samples, "--out", out), out, "reward"
        )

    def human_eval(self, peers: Path, workers: int) -> Checker:
        argv = (peers / "bin/evaluate_functional_correctness", self.samples, f"--problem_file={self.tasks}")
        return Checker((*argv, f"--n_workers={workers}"), Path(f"{self.samples}_results.jsonl"), "passed")


def workload(tasks: Path, folder: Path, per_task: int) -> Workload:
    """Each copy of a solution differs by a comment, so that no cache could stand in for running it."""
    data = gzip.decompress(tasks.read_bytes()) if tasks.suffix == ".gz" else tasks.read_bytes()
    lines = [
        json.dumps({"task_id": row["task_id"], "completion": f"{row['canonical_solution']}\n# sample {number}\n"})
        for row in map(json.loads, data.splitlines())
        for number in range(per_task)
    ]
    (samples := folder / f"samples-{per_task}.jsonl").write_text("\n".join(lines) + "\n")
    return Workload(tasks, samples, len(lines))


def best_workers(work: Workload, peers: Path, cores: int) -> int:
    counts = sorted({cores, cores + 1, 2 * cores, 4 * cores, DEFAULT_WORKERS})
    trial = {workers: work.human_eval(peers, workers).seconds(work.count) for workers in counts}
    print("human-eval's trial: " + ", ".join(f"{workers} workers {trial[workers]:.2f} s" for workers in counts))
    return min(trial, key=trial.__getitem__)


def compare(work: Workload, peers: Path, best: int, repeats: int) -> None:
    checkers = {"rolltap verify": work.rolltap()}
    for workers in dict.fromkeys([DEFAULT_WORKERS, best]):
        notes = ["default"] * (workers == DEFAULT_WORKERS) + ["best"] * (workers == best)
        checkers[f"human-eval, {workers} workers ({', '.join(notes)})"] = work.human_eval(peers, workers)
    names, times = list(checkers), {name: list[float]() for name in checkers}
    for repeat in range(repeats):
        for name in names[repeat % len(names) :] + names[: repeat % len(names)]:
            times[name].append(checkers[name].seconds(work.count))
    ours = statistics.median(times[names[0]])
    print(f"\n{work.count} samples, all passed in each of {repeats} runs. Above 1, rolltap is the faster.\n")
    print("| command | median s | range s | its time / rolltap's |\n|---|---|---|---|")
    for name, seconds in times.items():
        median = statistics.median(seconds)
        print(f"| {name} | {median:.2f} | {min(seconds):.2f} to {max(seconds):.2f} | {median / ours:.2f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tasks", type=Path, help="HumanEval.jsonl.gz")
    parser.add_argument("--peers", type=Path, default=Path("build/verifier-peers"), help="a venv with human-eval")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--per-task", type=int, nargs="+", default=[1, 10], help="samples for each task")
    options = parser.parse_args()
    if min(options.repeats, *options.per_task) < 1:
        parser.error("--repeats and --per-task must be at least 1")
    if not options.tasks.is_file():
        parser.error(f"there is no file {options.tasks}")
    if not (options.peers / "bin/evaluate_functional_correctness").exists():
        parser.error(f"{options.peers} lacks human-eval. Make a venv there from benchmarks/verifier_peers.txt")
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        parser.error("human-eval has no isolation. Run this under: bwrap --dev-bind / / --unshare-net")
    cores = len(os.sched_getaffinity(0))
    print(f"{cores} cores, with a load of {os.getloadavg()[0]:.1f} at the start")
    with tempfile.TemporaryDirectory() as folder:
        first = workload(options.tasks.resolve(), Path(folder), 1)
        first.rolltap().seconds(first.count)  # warms its files, as the trial does human-eval's
        best = best_workers(first, options.peers, cores)
        for per_task in options.per_task:
            compare(workload(first.tasks, Path(folder), per_task), options.peers, best, options.repeats)


if __name__ == "__main__":
    main()
