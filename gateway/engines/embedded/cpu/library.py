"""Compile the kernels for this machine, keep the result, and load it."""

import ctypes
import hashlib
import os
import shlex
import subprocess
import tempfile
from functools import cache
from pathlib import Path

import torch

from rolltap.core.errors import describe
from rolltap.core.terminal import warn

ALIGNMENT = 32  # every size that a kernel takes is a multiple of this, which is the widest machine's panel

_SOURCES = Path(__file__).parent
_FLAGS = ("-O2", "-funroll-loops", "-march=native", "-ffp-contract=fast", "-fno-strict-aliasing", "-fopenmp", "-fPIC")


@cache
def kernels() -> ctypes.CDLL | None:
    """Return the loaded kernels, or None if they cannot be built. They run on PyTorch's own OpenMP threads."""
    try:
        return ctypes.CDLL(str(_compiled()))
    except (OSError, subprocess.CalledProcessError) as error:
        cause = getattr(error, "stderr", None) or describe(error)
        warn(f"the CPU kernels could not be built with gcc, so the model runs slower: {cause.strip()[-300:]}")
        return None


def panel_columns(library: ctypes.CDLL) -> int:
    return ctypes.c_int.in_dll(library, "panel_columns").value


def address(tensor: torch.Tensor | None) -> int | None:
    """Return a tensor's address for a kernel. The caller keeps the tensor alive."""
    if tensor is None:
        return None
    assert tensor.is_cpu and tensor.is_contiguous()
    return tensor.data_ptr()


def _compiled() -> Path:
    command = [*shlex.split(os.environ.get("CC") or "gcc"), *_FLAGS, str(_SOURCES / "decoder.c")]
    # With its macros, the preprocessed source names the compiler and the processor too. Machines may share a home.
    source = subprocess.run([*command, "-E", "-P", "-dD"], check=True, capture_output=True, text=True).stdout
    digest = hashlib.sha256(repr((_FLAGS, source)).encode()).hexdigest()
    caches = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    path = caches / "rolltap" / "kernels" / f"{digest[:16]}.so"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            built = Path(folder) / path.name
            subprocess.run([*command, "-shared", "-o", str(built), "-lm"], check=True, capture_output=True, text=True)
            built.replace(path)
    return path
