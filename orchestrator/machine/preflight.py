"""Check in seconds that a GPU box can train, before gigabytes are installed. It needs only the standard library.

The Makefile runs it. `check` prints each fault with its remedy, `torch-index` the index whose torch fits the driver,
and `config` the shipped config that fits the card.
"""

import ctypes
import importlib.util
import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path

from rolltap.orchestrator.machine.card import CUDA_13, GIB, Card, builds_for, find_card

SMALLEST_CARD_GIB = 21  # a "24 GB" card shows 22 to 24
LARGE_CARD_GIB = 38
RAM_GIB = 15
TRAINER_DISK_GIB = 8
VLLM_DISK_GIB = 14
MODEL_DISK_GIB = 9

_BFLOAT16 = 8.0  # the first compute capability that has it
_LANDLOCK_WITH_PORTS = 4  # the version in Linux 6.7
_CGROUP_LIMITS = (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"))
_PYTHON = f"python{sys.version_info.major}.{sys.version_info.minor}"


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")


def card_faults(card: Card) -> Iterator[str]:
    if not builds_for(card):
        yield f"Driver {card.driver} is too old for {card.name}. Install driver {CUDA_13.oldest_driver} or later."
    if card.capability < _BFLOAT16:
        yield f"{card.name} has no bfloat16. Use a card of the Ampere generation or later, such as an A10 or an L4."


def tool_faults() -> Iterator[str]:
    """Check for what Triton needs: it compiles a C extension the first time that a kernel runs."""
    compiler = os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")
    include = Path(sysconfig.get_paths()["include"])
    if not compiler:
        yield "There is no C compiler, which Triton needs. Run `apt install build-essential`."
    elif not _compiles(compiler, "#include <stdlib.h>"):
        yield f"{compiler} cannot compile C, which Triton needs. Run `apt install build-essential`, or set CC."
    if not (include / "Python.h").is_file():
        yield f"There is no Python.h in {include}, which Triton needs. Run `apt install {_PYTHON}-dev`."
    if not importlib.util.find_spec("ensurepip"):
        yield f"This Python cannot make a virtual environment. Run `apt install {_PYTHON}-venv`."


def sandbox_faults() -> Iterator[str]:
    """Check that the GPU configs' agent can be confined: by bubblewrap, or else by Landlock, which needs root."""
    fault = _bubblewrap_fault()
    landlock = _landlock_version() if os.geteuid() == 0 else 0
    if not fault or landlock >= _LANDLOCK_WITH_PORTS:
        return
    if landlock:
        fault += (
            " Landlock can stand in, but before Linux 6.7 only for the built-in agent: "
            "`make train PREFLIGHT=true ARGS=agent.bash_tool=false`."
        )
    yield f"Agents need a sandbox. {fault}"


def disk_faults(needs: Mapping[Path, int]) -> Iterator[str]:
    """Check that folders have room for so many GiB each. Those on one file system share its room."""
    by_device = defaultdict(list)
    for folder in needs:
        by_device[_nearest(folder).stat().st_dev].append(folder)
    for folders in by_device.values():
        needed = sum(needs[folder] for folder in folders)
        free = shutil.disk_usage(_nearest(folders[0])).free / GIB
        if free < needed:
            yield (
                f"{' and '.join(map(str, folders))} will take about {needed} GiB, and {free:.1f} GiB are free. "
                "Make room, or move the caches to a larger disk with XDG_CACHE_HOME."
            )


def faults(card: Card) -> Iterator[str]:
    """Yield all that would stop `make train` on this machine, each with its remedy."""
    yield from card_faults(card)
    if card.total_bytes and card.total_bytes < SMALLEST_CARD_GIB * GIB:
        yield f"{card.name} has {card.total_bytes / GIB:.0f} GiB, and the shipped configs need a card of 24 GB or more."
    yield from tool_faults()
    yield from sandbox_faults()
    ram = _ram_bytes() / GIB
    if ram < RAM_GIB:
        yield f"This machine has {ram:.0f} GiB of RAM, and the trainer and vLLM need 16 GB between them."
    yield from disk_faults(_still_to_install())


def _still_to_install() -> dict[Path, int]:
    models = Path(os.environ.get("HF_HOME") or cache_folder() / "huggingface")
    sizes = [
        (Path(".venv").absolute(), "complete", TRAINER_DISK_GIB),
        (cache_folder() / "rolltap", "vllm-*/complete", VLLM_DISK_GIB),
        (models, "hub/models--Qwen--*/snapshots/*/*.safetensors", MODEL_DISK_GIB),
    ]
    return {folder: gib for folder, marker, gib in sizes if not any(folder.glob(marker))}


def _compiles(compiler: str, source: str) -> bool:
    argv = [*shlex.split(compiler), "-x", "c", "-c", "-", "-o", os.devnull]
    try:
        return subprocess.run(argv, input=source, text=True, capture_output=True, timeout=60).returncode == 0
    except (OSError, subprocess.SubprocessError):
        return False


def _bubblewrap_fault() -> str | None:
    """Try the options that the sandbox relies on, since an installed bubblewrap often cannot run."""
    if not shutil.which("bwrap"):
        return "Run `apt install bubblewrap`."
    argv = ["bwrap", "--unshare-pid", "--unshare-net", "--ro-bind", "/", "/", "--proc", "/proc"]
    argv += ["--perms", "1777", "--tmpfs", "/tmp", "/bin/sh", "-c", ":"]
    tried = subprocess.run(argv, capture_output=True, text=True)
    if tried.returncode == 0:
        return None
    if "--perms" in tried.stderr:
        return "This bubblewrap is too old to have --perms. Put a later one on the PATH, such as conda-forge's."
    return (
        f"bubblewrap cannot make one here ({tried.stderr.strip()[-200:]}). On Ubuntu 24.04, give bwrap an AppArmor "
        "profile with `userns`, or run as root. In a container, allow namespaces."
    )


def _landlock_version() -> int:
    """Ask the kernel, by landlock_create_ruleset(2). 0 if it has none."""
    create_ruleset, ask_version = 444, 1
    return max(0, int(ctypes.CDLL(None).syscall(*map(ctypes.c_long, (create_ruleset, 0, 0, ask_version)))))


def _nearest(folder: Path) -> Path:
    return next(path for path in (folder, *folder.parents) if path.exists())


def _ram_bytes() -> int:
    """A rented container sees its host's memory, and may use only its own limit."""
    limits = [path.read_text().strip() for path in _CGROUP_LIMITS if path.is_file()]
    physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min([physical, *(int(limit) for limit in limits if limit.isdigit())])


def main(question: str) -> None:
    card = find_card()
    if question == "config":
        is_small = card and card.total_bytes and card.total_bytes < LARGE_CARD_GIB * GIB
        print("gpu-24gb" if is_small else "gpu")
    elif question == "torch-index":
        builds = builds_for(card) if card else None
        index = builds.torch_index if builds else None
        print(index or "")
    else:
        found = list(faults(card)) if card else ["nvidia-smi shows no usable GPU. Check CUDA_VISIBLE_DEVICES."]
        if found:
            listing = "".join(f"- {fault}\n" for fault in found)
            sys.exit(
                f"This machine cannot train on its GPU yet:\n{listing}"
                "Add GPU= to the make command to use the CPU, or PREFLIGHT=true to install regardless."
            )


if __name__ == "__main__":
    main(sys.argv[1])
