"""Where the user finds the weights of a training on a Tinker server."""

import shlex
from pathlib import Path

from rolltap.gateway.engines.tinker.weights import read_weights
from rolltap.orchestrator.config import Config


def published_folder(run_folder: Path) -> Path:
    """It names the weights that the run's gateway samples from."""
    return run_folder / "checkpoints" / "published"


def remote_weights(config: Config, run_folder: Path) -> dict[str, str]:
    """Describe the kept checkpoint, which must be exported and published, for the report."""
    state = read_weights(run_folder / "adapter", config.model.name).path
    sampler = read_weights(published_folder(run_folder), config.model.name).path
    download = ["tinker", "checkpoint", "download", sampler]
    if config.engine.url:  # that command sends SkyRL a route that it does not have
        model_id, _, name = sampler.removeprefix("tinker://").split("/")
        address = f"{config.engine.url[0].rstrip('/')}/api/v1/training_runs/{model_id}/checkpoints/{name}/download"
        download = ["curl", "-fo", "adapter.tar.gz", address]
    return {"state": state, "sampler": sampler, "download": shlex.join(download)}
