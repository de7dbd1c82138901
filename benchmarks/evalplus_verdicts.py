"""Whether EvalPlus's references pass, and whether our verdicts on other solutions are the evalplus package's.

    .venv/bin/python benchmarks/evalplus_verdicts.py references DATA
    .venv/bin/python benchmarks/evalplus_verdicts.py verdicts DATA [--peer VENV] [--tasks 150]

DATA holds HumanEvalPlus.jsonl.gz, MbppPlus.jsonl.gz, MbppPlus-OriginFmt.jsonl.gz, HumanEval.jsonl.gz and mbpp.jsonl.
The other solutions are, for a seeded sample of tasks, the original data set's reference and mutants of EvalPlus's.
The package has no isolation, so it runs with a read-only file system, an empty home and no network.
"""

import argparse
import ast
import json
import random
import subprocess
import sys
import tempfile
import warnings
from collections import Counter
from pathlib import Path

from rolltap.core.user_files import read_records

FILES = ("HumanEvalPlus", "MbppPlus", "MbppPlus-OriginFmt")
NEVER_PASSES_IN_PEER = "HumanEval/32"  # evalplus 0.3.1 does not count the inputs that find_zero gets right
SWAPS = {
    ast.Lt: ast.LtE,
    ast.LtE: ast.Lt,
    ast.Gt: ast.GtE,
    ast.GtE: ast.Gt,
    ast.Eq: ast.GtE,
    ast.NotEq: ast.Lt,
    ast.Add: ast.Sub,
    ast.Sub: ast.Add,
    ast.Div: ast.FloorDiv,
    ast.FloorDiv: ast.Div,
    ast.And: ast.Or,
    ast.Or: ast.And,
}


def read(path: Path) -> dict[str, dict]:
    """Read a file's rows by EvalPlus's ids."""
    rows = [row for _, row in read_records(path)]
    return {f"Mbpp/{row['task_id']}" if "code" in row else row["task_id"]: row for row in rows}


def mutate(node: ast.AST) -> bool:
    """Make one small mistake in a node. Returns False if it has room for none."""
    if isinstance(node, ast.Compare) and type(node.ops[0]) in SWAPS:
        node.ops[0] = SWAPS[type(node.ops[0])]()
    elif isinstance(node, ast.BinOp | ast.BoolOp) and type(node.op) in SWAPS:
        node.op = SWAPS[type(node.op)]()
    elif isinstance(node, ast.Constant) and type(node.value) is int:
        node.value += 1
    elif isinstance(node, ast.If):
        node.test = ast.Constant(False)
    else:
        return False
    return True


def mutants(source: str, count: int, chance: random.Random) -> list[str]:
    found = []
    for place in range(len(list(ast.walk(ast.parse(source))))):
        tree = ast.parse(source)
        if mutate(list(ast.walk(tree))[place]):
            found.append(f"\n{ast.unparse(tree)}\n")
    return chance.sample(found, min(count, len(found)))


def our_scores(tasks: Path, samples: list[tuple[str, str]], folder: Path) -> list[dict]:
    rows = read(tasks)
    asked, out = folder / f"{tasks.name}.samples.jsonl", folder / f"{tasks.name}.scores.jsonl"
    lines = [json.dumps({"task_id": rows[task_id]["task_id"], "completion": text}) for task_id, text in samples]
    asked.write_text("\n".join(lines))
    command = [sys.executable, "-m", "rolltap", "verify", "--tasks", tasks, "--samples", asked, "--out", out]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return [row for _, row in read_records(out)]


def peer_verdicts(peer: Path, data: Path, solutions: dict[str, list[str]], folder: Path) -> dict[str, list[str]]:
    out = folder / "peer.jsonl"
    isolation = ["bwrap", "--ro-bind", "/", "/", "--dev", "/dev", "--bind", folder, folder]
    isolation += ["--unshare-net", "--unshare-pid", "--proc", "/proc", "--die-with-parent"]
    environment = {
        "PATH": "/usr/bin:/bin",
        "HOME": str(folder),
        "TMPDIR": str(folder),
        "PYTHONHASHSEED": "0",
        "OMP_NUM_THREADS": "1",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "HUMANEVAL_OVERRIDE_PATH": str(data / "HumanEvalPlus.jsonl.gz"),
        "MBPP_OVERRIDE_PATH": str(data / "MbppPlus.jsonl.gz"),
    }
    subprocess.run(
        [*isolation, peer / "bin/python", Path(__file__).resolve().with_name("evalplus_peer.py"), out],
        input="\n".join(map(json.dumps, solutions.items())),
        text=True,
        env=environment,
        check=True,
    )
    return dict(map(json.loads, out.read_text().splitlines()))


def check_references(data: Path, folder: Path) -> int:
    """Print how many references pass in each file. Returns the number that do not."""
    failed = 0
    for name in FILES:
        path = data / f"{name}.jsonl.gz"
        samples = [(task_id, row.get("code") or row["canonical_solution"]) for task_id, row in read(path).items()]
        wrong = [score for score in our_scores(path, samples, folder) if score["reward"] != 1 or score["findings"]]
        print(f"{name}: {len(samples) - len(wrong)} of {len(samples)} references pass, with no finding", flush=True)
        for score in wrong:
            print(f"  {score['task_id']}: {score['evidence']} {score['findings']}", flush=True)
        failed += len(wrong)
    return failed


def other_solutions(data: Path, tasks: int, mutants_each: int, seed: int) -> dict[str, list[str]]:
    rows = read(data / "HumanEvalPlus.jsonl.gz") | read(data / "MbppPlus.jsonl.gz")
    originals = read(data / "HumanEval.jsonl.gz") | read(data / "mbpp.jsonl")
    del rows[NEVER_PASSES_IN_PEER]
    chance = random.Random(seed)
    solutions = {}
    for task_id in chance.sample(list(rows), min(tasks, len(rows))):
        row, original = rows[task_id], originals[task_id]
        solutions[task_id] = [
            original.get("code") or original["canonical_solution"],
            *mutants(row["prompt"] + row["canonical_solution"], mutants_each, chance),
        ]
    return solutions


def check_verdicts(data: Path, peer: Path, solutions: dict[str, list[str]], folder: Path) -> int:
    """Print how many verdicts agree in each file. Returns the number that do not."""
    theirs = peer_verdicts(peer, data, solutions, folder)
    differing = 0
    for name in FILES:
        path = data / f"{name}.jsonl.gz"
        task_ids = [task_id for task_id in read(path) if task_id in solutions]
        samples = [(task_id, text) for task_id in task_ids for text in solutions[task_id]]
        verdicts = [verdict for task_id in task_ids for verdict in theirs[task_id]]
        agreed = Counter()
        for (task_id, text), verdict, score in zip(samples, verdicts, our_scores(path, samples, folder), strict=True):
            if score["reward"] == (verdict == "passes"):
                agreed[verdict] += 1
            else:
                print(f"  {task_id}: evalplus: {verdict}. rolltap: {score['evidence']}. For {text!r}")
        counts = ", ".join(f"{kind} {agreed[kind]} of {count}" for kind, count in sorted(Counter(verdicts).items()))
        print(f"{name}: {agreed.total()} of {len(samples)} verdicts agree ({counts})", flush=True)
        differing += len(samples) - agreed.total()
    return differing


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=["references", "verdicts"])
    parser.add_argument("data", type=Path)
    parser.add_argument("--peer", type=Path, default=Path("build/evalplus-peer"), help="a venv with evalplus")
    parser.add_argument("--tasks", type=int, default=150)
    parser.add_argument("--mutants", type=int, default=2, help="for each task")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    warnings.simplefilter("ignore")  # the references have invalid escapes
    data = options.data.resolve()
    with tempfile.TemporaryDirectory() as folder:
        if options.part == "references":
            wrong = check_references(data, Path(folder))
        else:
            solutions = other_solutions(data, options.tasks, options.mutants, options.seed)
            wrong = check_verdicts(data, options.peer.resolve(), solutions, Path(folder))
    sys.exit(1 if wrong else 0)


if __name__ == "__main__":
    main()
