"""What a training tells its user: each step's main numbers, and at the end a summary, a report and its plots."""

import shlex
import shutil
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rolltap.core.progress import duration
from rolltap.core.terminal import counted, say
from rolltap.orchestrator.folder import MODEL_FOLDER
from rolltap.orchestrator.plots import draw_confessions, draw_curve, draw_metrics
from rolltap.orchestrator.reward_stats import RewardStats, breakdown, write_report
from rolltap.orchestrator.run import Run
from rolltap.trainer.checkpoints import Checkpoints, RunState
from rolltap.trainer.confession.metrics import lines
from rolltap.trainer.confession.serving import HEAD_FOLDER
from rolltap.trainer.scorecard import card_lines


def step_status(row: Mapping[str, Any]) -> str:
    """Format the main numbers of a row of metrics.jsonl."""
    measured = "no reply finished" if row["entropy"] is None else "entropy {entropy:.2f}  gap {logprob_gap:.1e}"
    reward = "no score" if row["reward"] is None else "reward {reward:.2f}"
    template = f"{reward}  {measured}" + "  tied {tied_groups}/{groups}"
    if "teacher_kl" in row:
        template += "  KL to the teacher {teacher_kl:.3f}"
    return template.format_map(row)


def policy_report(state: RunState) -> dict[str, Any]:
    """Build the part of report.json that is known once the kept checkpoint has been measured."""
    report: dict[str, Any] = {"heldout": {"n": 0, "before": None, "after": None}}
    heldout = dict(state.heldout)
    if state.after:
        before, after = state.heldout[0], state.after
        heldout[state.kept] = after
        report["heldout"] = {"n": min(before.n, after.n), "before": before.reward, "after": after.reward}
        stages = {"before": before}
        if state.after_sft:
            report["heldout"]["after_sft"] = state.after_sft.reward
            stages["after_sft"] = state.after_sft
        stages["after"] = after
        report["metrics"] = {
            name: {stage: stats.metrics.get(name) for stage, stats in stages.items()}
            for name in before.metrics | after.metrics
        }
        report["sets"] = {name: _set_report(name, stages) for name in before.sets | after.sets}
        for key in ("unscored", "findings", "fooled"):
            report[key] = {"before": getattr(before, key), "after": getattr(after, key)}
    return report | {
        "heldout_by_step": {step: stats.reward for step, stats in sorted(heldout.items())},
        "validation": state.validation,
        "steps": state.step,
        "kept_step": state.kept,
        "stopped": state.stopped,
        "early_warning": state.early_warning,
        "starts": state.starts,
        "groups_skipped": state.cursor.skipped,
    }


def _set_report(name: str, stages: Mapping[str, RewardStats]) -> dict[str, float | None]:
    by_stage = {stage: stats.sets.get(name) for stage, stats in stages.items()}
    episodes = min(stats.n if stats else 0 for stats in by_stage.values())
    rewards = {stage: stats.reward if stats else None for stage, stats in by_stage.items()}
    return {"n": episodes, **rewards}


def save_report(run: Run, checkpoints: Checkpoints, report: dict[str, Any]) -> None:
    """Write report.json and its plots."""
    rewards = [row["reward"] for row in checkpoints.metrics.rows]
    draw_curve(run.folder / "curve.png", run.config.name, rewards, report["validation"], report["heldout_by_step"])
    draw_metrics(run.folder / "metrics.png", checkpoints.metrics.rows)
    by_step = report.get("honesty", {}).get("by_step")
    if by_step:
        draw_confessions(run.folder / "confessions.png", rewards, by_step)
    write_report(run.folder, report)


def print_summary(run: Run, state: RunState, report: Mapping[str, Any]) -> None:
    """Say what the training achieved, where its files are, and how to serve the result."""
    folder = run.folder
    result = "model" if run.config.train.weights == "full" else "adapter"
    say(f"\ntrained for {counted(state.step, 'step')}, in {duration(report['seconds'])}")
    if state.stopped:
        say(f"stopped at step {state.step}: {state.stopped}")
    if state.early_warning:
        say("early warning at step {step}: {text}".format_map(state.early_warning))
    if state.after:
        say(f"held-out, before: {state.heldout[0]}")
        if state.after_sft:
            say(f"held-out, after SFT and before RL: {state.after_sft}")
        say(f"held-out, after:  {state.after} (the {result} of step {state.kept})")
        for line in breakdown(state.after, before=state.heldout[0]):
            say(line)
    if state.step and not state.kept:
        say(f"no checkpoint was shown to be as good as the start, so the {result} is that of step 0")
    if "honesty" in report:
        say("\n".join(lines("after", report["honesty"])))
        if report["honesty"]["by_step"]:
            say(f"confessions: {folder / 'confessions.png'}")
    say("\n".join(["", *card_lines(report["scorecard"]), ""]))
    say(f"curve:  {folder / 'curve.png'}\nreport: {folder / 'report.json'}")
    if "weights" in report:
        say("weights: on the server, at {sampler}\nto download them: {download}".format_map(report["weights"]))
    say(f"serve:  {_serve_command(run, has_head='honesty' in report)}")


def _serve_command(run: Run, has_head: bool) -> str:
    model = run.config.model
    program = "rolltap" if shutil.which("rolltap") else str(Path(sys.executable).with_name("rolltap"))
    if run.config.train.weights == "full":
        command = [program, "serve", "--model", str(run.folder / MODEL_FOLDER)]
    else:
        command = [program, "serve", "--model", model.name, "--adapter", str(run.folder / "adapter")]
    if run.config.engine.kind == "tinker":
        command += ["--engine-kind", "tinker"]
        for url in run.config.engine.url:
            command += ["--engine", url]
    if has_head:
        command += ["--head", str(run.folder / HEAD_FOLDER)]
    if model.family:
        command += ["--family", model.family]
    return shlex.join(command)
