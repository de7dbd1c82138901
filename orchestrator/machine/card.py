"""The GPU as nvidia-smi reports it, and the builds of torch and vLLM that its driver can run.

It needs only the standard library, since it runs before anything is installed.
"""

import os
import subprocess
from dataclasses import dataclass

GIB = 2**30

_FIELDS = "index,uuid,name,driver_version,compute_cap,memory.total,memory.free"
_BLACKWELL = 10.0


@dataclass(frozen=True)
class Card:
    name: str
    driver: int  # its major version
    capability: float
    total_bytes: int | None  # None where nvidia-smi gives no figure, as with unified memory
    free_bytes: int | None


@dataclass(frozen=True)
class Builds:
    cuda: str
    oldest_driver: int
    torch_index: str | None  # None: pip's own
    vllm: str
    vllm_indexes: tuple[str, ...] = ()


CUDA_13 = Builds(cuda="13", oldest_driver=580, torch_index=None, vllm="0.35.0")
CUDA_12 = Builds(
    cuda="12",
    oldest_driver=525,
    torch_index="https://download.pytorch.org/whl/cu126",  # it has no kernels for Blackwell
    vllm="0.32.0+cu129",  # the last release with a build for CUDA 12
    vllm_indexes=("https://wheels.vllm.ai/0.32.0/cu129", "https://download.pytorch.org/whl/cu129"),
)


def builds_for(card: Card) -> Builds | None:
    """Choose the newest builds that the card's driver can run, if there are any."""
    if card.driver >= CUDA_13.oldest_driver:
        return CUDA_13
    if card.driver >= CUDA_12.oldest_driver and card.capability < _BLACKWELL:
        return CUDA_12
    return None


def find_card(device: str = "cuda") -> Card | None:
    """Find the card that torch's `device` would be. None if that is the CPU, or nvidia-smi shows no such card."""
    if device == "cpu":
        return None
    try:
        query = ["nvidia-smi", f"--query-gpu={_FIELDS}", "--format=csv,noheader,nounits"]
        listing = subprocess.run(query, capture_output=True, text=True, timeout=20, check=True).stdout
    except (OSError, subprocess.SubprocessError):
        return None
    rows = [line.split(", ") for line in listing.splitlines() if ", " in line]
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(row[0] for row in rows)).split(",")
    position = int(device.partition(":")[2] or 0)
    wanted = visible[position].strip() if position < len(visible) else ""
    for index, uuid, name, driver, capability, total, free in rows:
        if wanted == index or (wanted.startswith("GPU-") and uuid.startswith(wanted)):
            return Card(
                name=name,
                driver=int(driver.partition(".")[0]),
                capability=float(capability),
                total_bytes=_bytes(total),
                free_bytes=_bytes(free),
            )
    return None


def _bytes(mebibytes: str) -> int | None:
    return int(mebibytes) * 2**20 if mebibytes.isdigit() else None
