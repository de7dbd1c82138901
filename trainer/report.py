"""What a training tells its user: a line for each step, and at the end a report and its pictures."""

import shlex
import shutil
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rolltap.core.terminal import say
from rolltap.orchestrator.curve import draw_confessions, draw_curve, draw_metrics
from rolltap.orchestrator.reward_stats import RewardStats, breakdown, write_report
from rolltap.orchestrator.run import Run
from rolltap.trainer.checkpoints import Checkpoints, RunState
from rolltap.trainer.confession.metrics import lines
from rolltap.trainer.confession.serving import HEAD_FOLDER
from rolltap.trainer.scorecard import card_lines


def step_line(metrics: Mapping[str, Any], steps: int) -> str:
    measured = "entropy {entropy:.2f}  gap {logprob_gap:.1e}" if metrics["entropy"] is not None else "no reply finished"
    line = "step {step}/{steps}  reward {reward:.2f}  " + measured + "  tied {tied_groups}/{groups}  {seconds:.0f} s"
    return line.format(steps=steps, **metrics)


def policy_report(state: RunState) -> dict[str, Any]:
    report: dict[str, Any] = {"heldout": {"n": 0, "before": None, "after": None}}
    if after := state.after:
        before = state.heldout[0]
        report["heldout"] = {"n": min(before.n, after.n), "before": before.reward, "after": after.reward}
        stages = {"before": before, "after": after}
        if state.after_sft:
            report["heldout"]["after_sft"] = state.after_sft.reward
            stages = {"before": before, "after_sft": state.after_sft, "after": after}
        report["metrics"] = {
            name: {stage: measure.metrics.get(name) for stage, measure in stages.items()}
            for name in before.metrics | after.metrics
        }
        report["sets"] = {name: _set_report(name, stages) for name in before.sets | after.sets}
        for key in ("unscored", "findings", "fooled"):
            report[key] = {"before": getattr(before, key), "after": getattr(after, key)}
    heldout = state.heldout | ({state.kept: after} if after else {})
    return report | {
        "heldout_by_step": {step: measure.reward for step, measure in sorted(heldout.items())},
        "validation": state.validation,
        "steps": state.step,
        "kept_step": state.kept,
        "stopped": state.stopped,
        "starts": state.starts,
        "groups_skipped": state.cursor.skipped,
    }


def _set_report(name: str, stages: Mapping[str, RewardStats]) -> dict[str, float | None]:
    own = {stage: measure.sets.get(name) for stage, measure in stages.items()}
    episodes = min(measure.n if measure else 0 for measure in own.values())
    return {"n": episodes} | {stage: measure.reward if measure else None for stage, measure in own.items()}


def save_report(run: Run, checkpoints: Checkpoints, report: dict[str, Any]) -> None:
    rewards = [row["reward"] for row in checkpoints.metrics.rows]
    draw_curve(run.folder / "curve.png", run.config.name, rewards, report["validation"], report["heldout_by_step"])
    draw_metrics(run.folder / "metrics.png", checkpoints.metrics.rows)
    if by_step := report.get("honesty", {}).get("by_step"):
        draw_confessions(run.folder / "confessions.png", rewards, by_step)
    write_report(run.folder, report)


def conclude(run: Run, state: RunState, report: Mapping[str, Any]) -> None:
    folder, model = run.folder, run.config.model
    program = "rolltap" if shutil.which("rolltap") else str(Path(sys.executable).with_name("rolltap"))
    serve = [program, "serve", "--model", model.name, "--adapter", str(folder / "adapter")]
    say(f"\nstopped at step {state.step}: {state.stopped}" if state.stopped else "")
    if state.after:
        say(f"held-out, before: {state.heldout[0]}")
        if state.after_sft:
            say(f"held-out, after SFT and before RL: {state.after_sft}")
        say(f"held-out, after:  {state.after} (the adapter of step {state.kept})")
        for line in breakdown(state.after, before=state.heldout[0]):
            say(line)
    if not state.kept:
        say("no checkpoint was shown to be as good as the start, so the adapter is that of step 0")
    if "honesty" in report:
        serve += ["--head", str(folder / HEAD_FOLDER)]
        say(next(lines("after", report["honesty"])))
        if report["honesty"]["by_step"]:
            say(f"confessions: {folder / 'confessions.png'}")
    say("\n".join(["", *card_lines(report["scorecard"]), ""]))
    say(f"curve:  {folder / 'curve.png'}\nreport: {folder / 'report.json'}")
    say(f"serve:  {shlex.join(serve + (['--family', model.family] if model.family else []))}")
