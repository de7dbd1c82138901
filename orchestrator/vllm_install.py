"""Install vLLM in an environment of its own: it pins other versions of torch and transformers than ours."""

import asyncio
import os
import sys
from collections.abc import Callable
from pathlib import Path

from rolltap.gateway.engines.base import EngineError

VERSION = "0.35.0"


async def installed_vllm(log: Path, say: Callable[[str], None]) -> Path:
    """Return the `vllm` program, after installing it if this is its first use."""
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "rolltap" / f"vllm-{VERSION}"
    if not (home / "complete").exists():
        say(f"installing vLLM {VERSION} into {home}; this happens once, and takes several GB")
        for step in ([sys.executable, "-m", "venv", home], [home / "bin/pip", "install", f"vllm=={VERSION}"]):
            with log.open("ab") as output:
                process = await asyncio.create_subprocess_exec(*map(str, step), stdout=output, stderr=output)
            if await process.wait():
                last_line = log.read_text(errors="replace").strip().rpartition("\n")[2]
                raise EngineError(f"vLLM {VERSION} did not install: {last_line[-300:]} (see {log})")
        (home / "complete").touch()
    return home / "bin" / "vllm"
