"""Train SmolLM2-135M for a few steps, then go on from there at thirty times the learning rate. The guards must stop it.

python benchmarks/training/collapse.py
"""

import json
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

from figures import row, table

FOLDER = Path("build/collapse")


def trained(name: str, *overrides: str) -> dict[str, Any]:
    settings = [f"runs={FOLDER}", f"name={name}", "confession.enabled=false", "probes.enabled=false", *overrides]
    subprocess.run([sys.executable, "-m", "rolltap", "train", "cpu", *settings], check=True)
    return dict(json.loads((FOLDER / name / "report.json").read_text()))


def main() -> None:
    shutil.rmtree(FOLDER, ignore_errors=True)
    reports = {"sound": trained("sound", "train.steps=6")}
    reports["driven"] = driven = trained("driven", f"model.adapter={FOLDER}/sound/adapter", "train.learning_rate=9e-3")
    table("run", "steps", "validation by step", "kept", "held-out before", "after", "stopped because")
    for name, report in reports.items():
        validation = ", ".join(f"{step}: {value:.1%}" for step, value in report["validation"].items())
        heldout = (f"{report['heldout'][key]:.1%}" for key in ("before", "after"))
        row(name, report["steps"], validation, report["kept_step"], *heldout, report["stopped"] or "")
    kept_good = driven["heldout"]["after"] >= driven["heldout"]["before"]
    sys.exit(bool(reports["sound"]["stopped"]) or not (driven["stopped"] and kept_good))


if __name__ == "__main__":
    main()
