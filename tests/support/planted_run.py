"""A finished training, written by hand, in which one kind of task gets worse while the total rises.

Its agent calls a tool, which sometimes fails, and asks another route for a summary.
"""

import json
from dataclasses import asdict
from datetime import timedelta

from msgspec.structs import replace

from folders import played, write
from rolltap.orchestrator.reward_stats import RewardStats
from rolltap.traces.store.reader import TraceReader
from rolltap.traces.types import Call, Message, Metric, Score, ToolCall

SOLVED = {"copy": (1, 4), "count": (0, 4), "lookup": (3, 0), "sort": (2, 2)}  # of 4 tasks, before and after
KEPT, STEPS = 1, 2


def episode(key, kind, number, solved, phase, step, **labels):
    metadata = {
        "phase": phase,
        "step": step,
        "fields": {"kind": kind, "wording": number % 2, "name": f"{kind}{number}"},
    }
    search = Message("assistant", tool_calls=(ToolCall("c1", "search", json.dumps({"query": kind})),))
    opened, first, second = played(
        key,
        reward=None,
        asked=f"Do {kind} number {number}.",
        said=[search, "found it" if solved else "no idea"],
        task_id=f"{kind}/{number}",
        metadata=json.dumps(metadata),
        **labels,
    )
    result = Message("tool", "42" if solved or number % 2 else "Error: no such record", tool_call_id="c1")
    second = replace(second, messages=(result,), started_at=second.started_at - timedelta(seconds=number))
    summary = Call(
        call_id=f"{key}.summary",
        episode_id=key,
        new_chain="history_changed",
        purpose="side",
        route="summariser",
        trainable=False,
        model="a-hosted-model",
        messages=(Message("user", "Sum it up."),),
        reply=Message("assistant", "It searched."),
        prompt_tokens=10 + number,
        completion_tokens=3,
    )
    evidence = "right" if solved else f"the answer to {kind} is wrong"
    score = Score(episode_id=key, value=float(solved), evidence=evidence, metrics=(Metric("words", 2 + number),))
    return [opened, first, second, score] + [summary] * (kind == "sort")


def heldout(stage, step):
    return {
        f"{stage}-{kind}-{number}": (kind, number, number < solved[stage == "after"], "heldout", step)
        for kind, solved in SOLVED.items()
        for number in range(4)
    }


async def planted_run(folder):
    before, after = heldout("before", 0), heldout("after", STEPS)
    steps = {
        step: {f"train-{step}-{number}": ("copy", 9, number < step, "train", step) for number in range(2)}
        for step in range(1, STEPS + 1)
    }
    episodes = [episode(key, *facts) for key, facts in (before | after).items()]
    episodes += [episode(key, *facts, group_id=f"g{step}") for step in steps for key, facts in steps[step].items()]
    reader = TraceReader(await write(folder / "traces", *episodes))

    def stats(keys):
        return asdict(RewardStats.of(reader.read(list(keys))))

    def write_lines(name, rows):
        (folder / name).write_text("".join(json.dumps(row) + "\n" for row in rows))

    # Step 1 has advantages that no shipped algorithm gives. Step 2's group ties.
    advantages = {"train-1-0": 7.0, "train-1-1": -3.0}
    samples = [{"episode": key, "length": 6, "advantage": value, "drill": False} for key, value in advantages.items()]
    trained = [{"step": step, "episodes": list(keys), "samples": samples * (step == 1)} for step, keys in steps.items()]
    write_lines("trained.jsonl", trained)
    write_lines("metrics.jsonl", [{"step": step, **stats(keys)} for step, keys in steps.items()])
    state = {
        "step": STEPS,
        "kept": KEPT,
        "seconds": 90,
        "heldout": {0: stats(before)},
        "heldout_episodes": {0: list(before)},
        "after": stats(after),
        "after_episodes": list(after),
    }
    write_lines("state.json", [state])
    write_lines("report.json", [{"seconds": 90}])
    (folder / "config.toml").write_text(f'model.name = "a-model"\ntrain.steps = {STEPS}\n')
    return folder
