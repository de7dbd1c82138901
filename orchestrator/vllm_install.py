"""Install the vLLM that fits the driver, in an environment of its own: it pins another torch than ours."""

import asyncio
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from rolltap.gateway.engines.base import EngineError
from rolltap.orchestrator.machine.card import CUDA_13, builds_for, find_card
from rolltap.orchestrator.machine.preflight import VLLM_DISK_GIB, cache_folder, card_faults, disk_faults, tool_faults

VERSION = CUDA_13.vllm


async def installed_vllm(log: Path, say: Callable[[str], None]) -> Path:
    """Return the `vllm` program, after installing it if this is its first use."""
    card = find_card()
    builds = (card and builds_for(card)) or CUDA_13
    home = cache_folder() / "rolltap" / f"vllm-{builds.vllm}"
    program = home / "bin" / "vllm"
    if (home / "complete").exists():
        return program

    if not card:
        raise EngineError("vLLM's own builds need an NVIDIA GPU. To run another build, name it in vllm.program.")
    faults = [*card_faults(card), *tool_faults(), *disk_faults({home: VLLM_DISK_GIB})]
    if faults:
        raise EngineError(f"vLLM cannot run on this machine yet. {' '.join(faults)}")

    say(f"installing vLLM {builds.vllm} into {home}; this happens once, and takes several GB")
    indexes = [f"--extra-index-url={index}" for index in builds.vllm_indexes]
    create: list[str | Path] = [sys.executable, "-m", "venv", home]
    install: list[str | Path] = [home / "bin/pip", "install", "--no-cache-dir", f"vllm=={builds.vllm}", *indexes]
    for step in (create, install):
        if not await _succeeds(step, log):
            raise EngineError(f"vLLM {builds.vllm} did not install: {_pip_error(log)} (see {log})")
    if not await _succeeds([program, "download-kernels"], log):
        say(f"vLLM's precompiled kernels did not download, so it may need nvcc to build them; see {log}")
    (home / "complete").touch()
    return program


async def _succeeds(argv: Sequence[str | Path], log: Path) -> bool:
    with log.open("ab") as output:
        process = await asyncio.create_subprocess_exec(*argv, stdout=output, stderr=output)
    return await process.wait() == 0


def _pip_error(log: Path) -> str:
    """Find pip's last error. Its notice of a newer pip comes after that."""
    lines = log.read_text(errors="replace").strip().splitlines()
    errors = [line for line in lines if line.lower().startswith("error")]
    return (errors or lines or [""])[-1][:300]
