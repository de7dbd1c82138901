"""Run SkyRL's Tinker server on loopback, with its JAX backend on the CPU. It needs an environment of its own:

uv venv --python 3.12 build/skyrl && uv pip install --python build/skyrl 'skyrl[tinker,jax]==0.5.0' 'jax<0.12' uv

Flax 0.12.12 cannot import JAX 0.12, hence the bound.
"""

import json
import os
import signal
import socket
import subprocess
import time
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

START_SECONDS = 300
# JAX compiles anew for each size of batch, so these fix the sizes.
BATCHES = {"train_micro_batch_size": 1, "sample_max_num_sequences": 48}


@contextmanager
def skyrl_server(environment: Path, model: Path, folder: Path, adapters: int = 1) -> Iterator[str]:
    """Yield the server's address. It holds one adapter at a time, as its FSDP backend does, unless told otherwise."""
    environment = environment.absolute()
    folder.mkdir(exist_ok=True)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    backend = BATCHES | {"max_lora_adapters": adapters + 1, "max_lora_rank": 16}  # one is the base model
    command = ["uv", "run", "--no-project", "--offline", "-m", "skyrl.tinker.api", "--base-model", str(model)]
    command += ["--host", "127.0.0.1", "--port", str(port), "--backend", "jax", "--backend-config", json.dumps(backend)]
    command += ["--checkpoints-base", str(folder / "checkpoints"), "--database-url", f"sqlite:///{folder}/tinker.db"]
    variables = os.environ | {
        "VIRTUAL_ENV": str(environment),
        "PATH": f"{environment / 'bin'}{os.pathsep}{os.environ['PATH']}",
        "PYTHONPATH": "",
        "HOME": str(folder),
        "JAX_PLATFORMS": "cpu",
    }
    log = folder / "server.log"
    with log.open("w") as output:
        server = subprocess.Popen(
            command, cwd=folder, env=variables, stdout=output, stderr=output, start_new_session=True
        )
    try:
        url = f"http://127.0.0.1:{port}"
        deadline = time.monotonic() + START_SECONDS
        while not (_answers(url) and "Starting background engine" in log.read_text()):
            if server.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"SkyRL did not start:\n{log.read_text()[-3000:]}")
            time.sleep(0.5)
        yield url
    finally:
        with suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)
        server.wait()


def _answers(url: str) -> bool:
    try:
        urllib.request.urlopen(f"{url}/api/v1/healthz", timeout=5).close()
    except OSError:
        return False
    return True
