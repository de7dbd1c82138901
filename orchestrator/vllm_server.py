"""Start and stop a vLLM server beside the trainer."""

import asyncio
import json
import os
import signal
import socket
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import aiohttp
from pydantic import Field

from rolltap.core.settings import ExistingPath, Settings
from rolltap.gateway.engines.base import EngineError
from rolltap.gateway.settings import ModelSettings
from rolltap.orchestrator.vllm_install import installed_vllm
from rolltap.orchestrator.vllm_log import failure_cause

LORA_RANKS = (1, 8, 16, 32, 64, 128, 256, 320, 512)  # all that --max-lora-rank takes
ENVIRONMENT = {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1", "VLLM_NO_USAGE_STATS": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}

# Runs the server, and ends its whole process group once the trainer's end of the pipe closes, even by kill -9.
_TETHER = 'exec 3<&0; (read -r _ <&3; kill -TERM 0) & exec "$@" </dev/null'


class VllmSettings(Settings):
    program: ExistingPath | None = None
    memory_share: float = Field(default=0.45, gt=0, lt=1)
    start_seconds: float = Field(default=1800, gt=0)
    arguments: tuple[str, ...] = ()


@dataclass(frozen=True)
class Adapters:
    """What a run will ask the server to hold."""

    rank: int
    head_rank: int
    older: int  # further versions that are in use beside the latest


def arguments(settings: VllmSettings, model: ModelSettings, adapters: Adapters | None, port: int) -> list[str]:
    """With no `adapters`, the server is for whole checkpoints."""
    options = {
        "--host": "127.0.0.1",
        "--port": port,
        "--dtype": "bfloat16" if model.dtype == "auto" else model.dtype,
        "--gpu-memory-utilization": settings.memory_share,
        "--max-model-len": model.context_window,
        "--logprobs-mode": "processed_logprobs",
        "--generation-config": "vllm",
        "--structured-outputs-config": '{"backend": "guidance"}',  # the trainer repeats this backend's masks
    }
    flags = []
    for flag, value in options.items():
        if value is not None:
            flags += [flag, str(value)]
    if adapters:
        flags += _lora_flags(model, adapters)
    # It is sent only token ids, so a model's vision encoder would take memory for nothing.
    return ["serve", model.name, "--language-model-only", *flags, *settings.arguments]


def _lora_flags(model: ModelSettings, adapters: Adapters) -> list[str]:
    lora_rank = adapters.rank
    if model.adapter:
        lora_rank = json.loads((model.adapter / "adapter_config.json").read_bytes())["r"]
    needed_rank = lora_rank + adapters.head_rank
    max_rank = next((rank for rank in LORA_RANKS if rank >= needed_rank), LORA_RANKS[-1])
    count = 2 + adapters.older + bool(adapters.head_rank)  # calls in flight finish on older adapters
    return ["--enable-lora", "--max-lora-rank", str(max_rank), "--max-loras", str(count)]


@asynccontextmanager
async def vllm_server(
    settings: VllmSettings, model: ModelSettings, adapters: Adapters | None, log: Path, say: Callable[[str], None]
) -> AsyncIterator[str]:
    """Start a server, yield its URL once it is ready, and stop it at the end."""
    program = settings.program or await installed_vllm(log, say)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    say(f"starting vLLM on {settings.memory_share:.0%} of the device's memory; its log is {log}")
    path = f"{program.parent}:{os.environ.get('PATH', '')}"
    environment = os.environ | ENVIRONMENT | {"PATH": path}
    if not adapters:
        environment["VLLM_SERVER_DEV_MODE"] = "1"  # only then has it the routes that replace its weights
    with log.open("ab") as output:
        log_start = output.tell()  # what lies before is of earlier starts
        process = await asyncio.create_subprocess_exec(
            *("/bin/sh", "-c", _TETHER, "sh", str(program), *arguments(settings, model, adapters, port)),
            env=environment,
            stdin=asyncio.subprocess.PIPE,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
    assert process.stdin
    try:
        url = f"http://127.0.0.1:{port}"
        await _until_healthy(url, process, settings.start_seconds, log, log_start)
        yield url
    finally:
        process.stdin.close()
        with suppress(TimeoutError):
            await asyncio.wait_for(process.wait(), 30)
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)  # a worker left behind would keep the GPU's memory
        await process.wait()


async def _until_healthy(
    url: str, process: asyncio.subprocess.Process, seconds: float, log: Path, log_start: int
) -> None:
    deadline = asyncio.get_running_loop().time() + seconds
    async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(5)) as http:
        while process.returncode is None:
            with suppress(aiohttp.ClientError, TimeoutError):
                async with http.get(f"{url}/health") as response:
                    if response.status == 200:
                        return
            if asyncio.get_running_loop().time() > deadline:
                raise EngineError(f"vLLM was not ready after {seconds:g} s; see {log}")
            await asyncio.sleep(0.5)
    if process.returncode < 0:
        name = signal.Signals(-process.returncode).name
        hint = ", perhaps for want of memory" if name == "SIGKILL" else ""
        raise EngineError(f"vLLM was ended by {name} as it started{hint} (see {log})")
    cause = failure_cause(log.read_bytes()[log_start:].decode(errors="replace"))
    raise EngineError(f"vLLM did not start: {cause or f'it exited with status {process.returncode}'} (see {log})")
