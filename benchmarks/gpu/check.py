"""Check that training works on this machine's GPU, and measure it. No network and no weights are needed.

Without a GPU, the same parts run on the CPU at toy size.

Stock TRL gets the fastest of its settings that fit the card. By count, it does 1.2, 3.3 and 1.1 times rolltap's
arithmetic on Qwen3-4B at the three lengths. rolltap saves only what a group shares, and the second has a long prompt.
"""

import argparse
import os
import shutil
import signal
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

from runner import Part, run_parts

HERE = Path(__file__).resolve().parent
MODELS = ("Qwen3-4B", "Qwen3.5-4B")
CPU_TIME_FACTOR = 4  # a CPU's parts are mostly imports, whose time depends on what else the machine is doing
HEADINGS = {
    "cuda": "# GPU check\n\nThe models of the update and of sampling are random, and have the real ones' shapes.",
    "cpu": "# GPU check, on a CPU\n\nCUDA did not run. Models and episodes are toys, so the figures measure nothing.",
}


def plan(device: str) -> list[Part]:
    """List the parts. Their budgets are for an H100, and add up to under 8 minutes."""

    def script(name: str, *arguments: str) -> list[str]:
        return [sys.executable, str(HERE / name), device, *arguments]

    tests = HERE.parents[1] / "tests" / "trainer" / "test_gpu.py"
    pytest = [sys.executable, "-m", "pytest", str(tests), "--noconftest", "-p", "no:cacheprovider"]
    pytest += ["-q", "--tb=short", "--disable-warnings"]
    parts = [
        Part("machine", script("card.py"), seconds=25),
        Part("loop", script("loop.py"), seconds=75),
        Part("random models", script("models.py"), seconds=30),
        Part("linear attention", script("linear_attention.py"), seconds=30, starts_early=True),
        Part("exactness", pytest, seconds=35),
    ]
    for model in MODELS:  # stock TRL's goes last, since on Qwen3.5 it may take all the time that is left
        parts += [
            Part(f"update, {model}, rolltap", script("updates.py", model, "rolltap"), seconds=55),
            Part(f"sampling, {model}", script("decoding.py", model), seconds=25),
            Part(f"update, {model}, stock TRL", script("updates.py", model, "trl"), seconds=55, is_baseline=True),
        ]
    return parts


def main() -> None:
    # Not by asking torch: one that cannot use the card must fail the check, and not pass it on the CPU.
    has_gpu = shutil.which("nvidia-smi") or Path("/dev/nvidiactl").exists()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=list(HEADINGS), default="cuda" if has_gpu else "cpu")
    parser.add_argument("--only", nargs="+", metavar="WORD", help="run the parts whose names hold one of these words")
    parser.add_argument("--time-factor", type=float, default=1, help="multiplies the time budgets, for a slower card")
    parser.add_argument("--report", type=Path, default=Path("build/gpu-check.md"))
    parser.add_argument("--scratch", type=Path, default=Path("build"), help="holds 17 GB of random models meanwhile")
    options = parser.parse_args()
    if not options.time_factor > 0:
        parser.error("--time-factor must be above 0")

    parts = plan(options.device)
    if options.only:
        for word in options.only:
            if not any(word in part.name for part in parts):
                parser.error(f"--only: no part is named {word!r}. They are: {'; '.join(part.name for part in parts)}")
        chosen = {part.name for part in parts if any(word in part.name for word in options.only)}
        if any(model in name for name in chosen for model in MODELS):
            chosen |= {"random models", "linear attention"}
        parts = [part for part in parts if part.name in {"machine", *chosen}]
    factor = options.time_factor * (CPU_TIME_FACTOR if options.device == "cpu" else 1)
    parts = [replace(part, seconds=factor * part.seconds) for part in parts]

    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # every part imports the same thousands of modules
    os.environ.setdefault("GOMP_SPINCOUNT", "10000")  # as the command line does
    os.environ.update(HF_HUB_OFFLINE="1", PYTEST_DISABLE_PLUGIN_AUTOLOAD="1", ROLLTAP_TEST_DEVICE=options.device)
    for stop in (signal.SIGINT, signal.SIGTERM):  # so that the running part and the models are removed
        signal.signal(stop, lambda number, _: sys.exit(128 + number))
    for folder in (options.scratch, options.report.parent):
        folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="gpu-check-", dir=options.scratch) as scratch:
        passed = run_parts(parts, Path(scratch).resolve(), options.report, HEADINGS[options.device])
    print(f"\n{options.report.read_text()}\n{'passed' if passed else 'FAILED'}. This report is in {options.report}")
    sys.exit(not passed)


if __name__ == "__main__":
    main()
