"""Train on an environment of Prime Intellect's verifiers, which runs its own harness and rewards.

    pip install "verifiers==0.4.*" uv
    python examples/verifiers_env/train.py

The taskset's id may be that of any installed taskset.

This has run only with verifiers 0.4, one agent, the `null` harness and the subprocess runtime.
"""

import os
from typing import Any

import verifiers.v1 as vf

import rolltap

CONFIG = {
    "name": "verifiers_env",
    "model": {"name": "HuggingFaceTB/SmolLM2-135M-Instruct"},
    "rollout": {"max_tokens": 16, "concurrency": 4},  # verifiers starts a process for each episode
}
# The default runtime is Prime's hosted one. A subprocess is not confined, so use docker for a harness that runs code.
AGENT = {"harness": {"id": "null"}, "runtime": {"type": "subprocess"}}
ENVIRONMENT = vf.resolve_env_config({"taskset": {"id": "reverse-words"}, "agent": AGENT})
BY_KEY = {task.key: task for task in vf.load_taskset(ENVIRONMENT.taskset).take(500)}
TASKS = [{"instruction": task.data.prompt_text or None, "key": key} for key, task in BY_KEY.items()]


async def rollout(task: dict[str, Any], episode: rolltap.Episode) -> float:
    variable = f"ROLLTAP_API_KEY_{episode.episode_id}"  # verifiers takes a key only from the environment
    os.environ[variable] = episode.api_key
    model = vf.ModelContext("policy", vf.EvalClientConfig(base_url=episode.base_url, api_key_var=variable))
    environment = vf.load_environment(ENVIRONMENT)
    try:
        async with environment.serving():
            result = await environment.run_episode(BY_KEY[task["key"]], model)
    finally:
        del os.environ[variable]
    if not result.ok:  # raising leaves the episode unscored
        errors = [*result.errors, *(error for trace in result.traces for error in trace.errors)]
        raise RuntimeError("; ".join(error.message for error in errors))
    return float(result.traces[0].reward)


if __name__ == "__main__":
    rolltap.train(CONFIG, tasks=TASKS, rollout=rollout)
