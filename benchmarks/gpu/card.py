"""What the machine is, its peak rate, and the memory that a part has used."""

import platform
import resource
import sys
import time
from importlib import metadata

import torch
from runner import add_row, read_tables, shared_folder

GIB = 1 << 30
PEAK = "peak TFLOP/s"
PACKAGES = ("transformers", "peft", "trl", "triton", "fla-core", "causal-conv1d")


def now(device: str) -> float:
    """Read the clock, once the device has done all that it was given."""
    if device == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def reset_peak_memory(device: str) -> None:
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()


def peak_gib(device: str) -> float:
    """Return the most that this process's tensors have held on the card. For a CPU, the most that it has held."""
    if device == "cuda":
        return torch.cuda.max_memory_allocated() / GIB
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / GIB


def share_of_peak(flops: float, seconds: float) -> str | None:
    """Give a rate as a share of the measured peak, unless measuring that failed."""
    for row in read_tables(shared_folder()).get("Machine", []):
        return f"{flops / seconds / 1e12 / row[PEAK]:.1%}"
    return None


def _peak_tflops(device: str) -> float:
    """Time a large matrix product in the training's precision. A data sheet's figure is higher, and never reached."""
    size, dtype = (8192, torch.bfloat16) if device == "cuda" else (1024, torch.float32)
    matrix = torch.randn(size, size, dtype=dtype, device=device)
    seconds = []
    for _ in range(5):
        started = now(device)
        for _ in range(4):
            torch.mm(matrix, matrix)
        seconds.append((now(device) - started) / 4)
    return 2 * size**3 / min(seconds) / 1e12


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "none"


def main(device: str) -> None:
    versions = {"Python": platform.python_version(), "torch": torch.__version__}
    add_row("Software", versions | {package: _version(package) for package in PACKAGES})
    if device == "cpu":
        machine = {"device": f"{platform.machine()} CPU", "threads": torch.get_num_threads()}
    elif torch.cuda.is_available():
        free, total = torch.cuda.mem_get_info()
        machine = {"device": torch.cuda.get_device_name(), "GiB": total / GIB, "free GiB": free / GIB}
    else:
        sys.exit(
            f"torch {torch.__version__} sees no GPU. Install a CUDA build that fits the driver, or use --device cpu"
        )
    add_row("Machine", machine | {PEAK: _peak_tflops(device)})


if __name__ == "__main__":
    main(sys.argv[1])
