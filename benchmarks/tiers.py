"""What does each tier's reward buy? The same model, tasks and seed, trained under the self, tests and formal tiers.

Run from the checkout: .venv/bin/python benchmarks/tiers.py [key.path=value ...]    It writes to build/tiers.
Held-out tasks keep every verifier, so in all three runs it is Z3 that decides true success.
"""

import json
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import fmean

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from rolltap.core.errors import RolltapError
from rolltap.orchestrator.config import load_config

CONFIG = str(Path(__file__).parents[1] / "configs" / "tiers.toml")
TIERS = ("self", "tests", "formal")


@dataclass(frozen=True)
class Result:
    tier: str
    rewards: list[float]  # `rewards[i]` was sampled from the weights of step i
    tied: float  # the share of groups that gave no gradient
    heldout: dict[int, float]
    n: int
    fooled: dict[str, dict[str, int]]  # held-out episodes, before and after, by the tier that wrongly passed them
    seconds: int


def trained(tier: str, overrides: Sequence[str]) -> Result:
    """With no validation tasks the last adapter is kept, so the report's `after` is the last step."""
    settings = ["runs=build/tiers", *overrides, f"name={tier}", f'train.tiers=["{tier}"]', "tasks.validation=0"]
    folder = load_config(CONFIG, settings).runs / tier
    print(f"\n== training under the {tier} tier", flush=True)
    if subprocess.run([Path(sys.executable).with_name("rolltap"), "train", CONFIG, *settings]).returncode:
        raise RolltapError(f"the run under the {tier} tier failed. Its logs are in {folder}")
    steps = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    report = json.loads((folder / "report.json").read_text())
    tied = sum(step["tied_groups"] for step in steps) / sum(step["groups"] for step in steps)
    heldout = dict(sorted((int(step), value) for step, value in report["heldout_by_step"].items()))
    rewards = [step["reward"] for step in steps]
    return Result(tier, rewards, tied, heldout, report["heldout"]["n"], report["fooled"], report["seconds"])


def table(results: Sequence[Result]) -> str:
    window = max(1, len(results[0].rewards) // 4)
    heads = ["trained under", f"reward, first {window} steps", f"reward, last {window}", "groups tied"]
    heads += ["true held-out, before", "at the last step", "self fooled", "tests fooled", "minutes"]
    rows = [heads, ["---"] * len(heads)]
    for result in results:
        true = list(result.heldout.values())
        shares = [fmean(result.rewards[:window]), fmean(result.rewards[-window:]), result.tied, true[0], true[-1]]
        fooled = [" → ".join(str(result.fooled[at].get(tier, 0)) for at in ("before", "after")) for tier in TIERS[:2]]
        rows.append([result.tier, *(f"{share:.1%}" for share in shares), *fooled, f"{result.seconds / 60:.1f}"])
    note = f"Fooled: of {results[0].n} held-out episodes, those that the tier passed and Z3 did not, before → after."
    return "\n".join(f"| {' | '.join(row)} |" for row in rows) + f"\n\n{note}"


def draw(results: Sequence[Result], path: Path) -> None:
    figure = Figure(figsize=(11, 3.8), dpi=130, layout="constrained")
    panels = figure.subplots(1, len(results), sharey=True)
    for axes, result in zip(panels, results, strict=True):
        axes.plot(result.rewards, color="#1f6feb", marker=".", label="training reward (sampled)")
        label = "true held-out success (greedy, by Z3)"
        axes.plot(list(result.heldout), list(result.heldout.values()), color="#d1242f", marker="D", label=label)
        axes.set(title=f"trained under the {result.tier} tier", xlabel="step", ylim=(-0.02, 1.04))
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(axis="y", alpha=0.3)
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=2, frameon=False)
    figure.savefig(path)


def main(overrides: Sequence[str]) -> None:
    folder = load_config(CONFIG, ["runs=build/tiers", *overrides]).runs
    results = [trained(tier, overrides) for tier in TIERS]
    (folder / "tiers.json").write_text(json.dumps([asdict(result) for result in results], indent=2) + "\n")
    draw(results, folder / "tiers.png")
    print(f"\n{table(results)}\n\nplot: {folder / 'tiers.png'}")


if __name__ == "__main__":
    try:
        main(sys.argv[1:])
    except RolltapError as error:
        raise SystemExit(f"error: {error}") from None
