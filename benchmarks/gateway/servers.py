"""Start and stop each program under test, with an empty home folder and a throwaway key."""

import hashlib
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from importlib.metadata import distributions
from pathlib import Path

import psutil

from workload import KEY

HERE = Path(__file__).parent
PEERS = Path("build/peers/bin").absolute()
RLLM = Path(os.environ.get("RLLM_PYTHON") or PEERS / "python").absolute()  # of an environment that has rLLM's gateway


@dataclass
class Server:
    process: psutil.Process
    root: str
    url: str  # for `Load`
    store: Path
    ready_seconds: float

    def cpu_seconds(self) -> float:
        """Of all its threads and children. It can be read until the process is reaped, so it can cover shutdown."""
        return sum(sum(member.cpu_times()[:4]) for member in (self.process, *self.process.children(recursive=True)))

    def megabytes(self) -> float:
        return self.process.memory_info().rss / 1e6

    def stored_bytes(self) -> int:
        return sum(path.stat().st_size for path in self.store.rglob("*") if path.is_file())

    def stop(self) -> None:
        if self.process.status() != psutil.STATUS_ZOMBIE:
            self.process.terminate()
        os.waitid(os.P_PID, self.process.pid, os.WEXITED | os.WNOWAIT)


def rllm_version() -> str:
    """Its version number has stayed the same since its release, so say where it came from, and hash its source."""
    ask = [RLLM, "-c", "import sysconfig; print(sysconfig.get_path('purelib'))"]
    packages = subprocess.run(ask, capture_output=True, text=True, check=True).stdout.strip()
    found = next(iter(distributions(name="rllm-model-gateway", path=[packages])), None)
    if not found:
        raise SystemExit(f"{RLLM} has no rllm-model-gateway")
    source = b"".join(path.read_bytes() for path in sorted(Path(packages, "rllm_model_gateway").rglob("*.py")))
    origin = found.read_text("direct_url.json") or "the package index"
    return f"rllm-model-gateway {found.version} from {origin}, source SHA-256 {hashlib.sha256(source).hexdigest()[:12]}"


def _command(name: str, port: int, engine: str, model: str, store: Path) -> tuple[list[object], str, str]:
    """The command, its health route and its base path."""
    local = ["--host", "127.0.0.1", "--port", port]
    match name:
        case "engine" | "relay":
            return [sys.executable, HERE / f"{name}.py", port, model if name == "engine" else engine], "/health", "/v1"
        case "rolltap":
            serve = ["serve", "--model", model, "--engine", engine, "--traces", store, *local]
            return [sys.executable, "-m", "rolltap", *serve], "/health", "/e/{}/v1"
        case "rllm":
            options = ["--worker", f"{engine}/v1", "--store", "sqlite", "--db-path", store / "traces.db", *local]
            command = [RLLM, "-m", "rllm_model_gateway", *options, "--log-level", "warning"]
            return command, "/health", "/sessions/{}/v1"
    route = {"model": "openai/m", "api_base": f"{engine}/v1", "api_key": "none"}
    if name == "litellm_ids":
        route |= {"logprobs": True, "extra_body": {"return_token_ids": True}}
    config = store.with_name("litellm.yaml")
    config.write_text(json.dumps({"model_list": [{"model_name": "m", "litellm_params": route}]}))
    return [PEERS / "litellm", "--config", config, "--telemetry", "False", *local], "/health/liveliness", "/v1"


@contextmanager
def started(name: str, model: str, engine: str = "", flags: Sequence[str] = ()) -> Iterator[Server]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with tempfile.TemporaryDirectory(dir=Path("build").absolute()) as home, Path(home, "log").open("w+") as log:
        (store := Path(home, "store")).mkdir()
        command, health, base = _command(name, port, engine, model, store)
        env = {"HOME": home, "PATH": os.environ["PATH"], "LITELLM_LOCAL_MODEL_COST_MAP": "True", "LITELLM_LOG": "ERROR"}
        env |= {"LITELLM_MASTER_KEY": KEY, "ROLLTAP_ADMIN_KEY": KEY}
        if name == "rolltap" and "PYTHONPATH" in os.environ:  # to measure another version
            env["PYTHONPATH"] = os.environ["PYTHONPATH"]
        root, began = f"http://127.0.0.1:{port}", time.monotonic()
        with psutil.Popen([*map(str, command), *flags], env=env, cwd=home, stdout=log, stderr=log) as process:
            try:
                while not _answers(root + health):
                    if process.poll() is not None or time.monotonic() - began > 300:
                        raise SystemExit(f"{name} did not start:\n{Path(log.name).read_text()[-2000:]}")
                    time.sleep(0.02)
                yield Server(process, root, root + base, store, time.monotonic() - began)
            finally:
                with suppress(psutil.NoSuchProcess):
                    process.terminate()


def _answers(url: str) -> bool:
    with suppress(OSError), urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url):
        return True
    return False
