"""A Harbor task's task.toml. Like Harbor, it accepts keys that it does not know.

The format follows the source of Harbor 0.26.0. `${NAME:-default}` is its default, no variable of the host's is passed,
and artifacts are not collected.
"""

import re
import tomllib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field

from rolltap.core.errors import RolltapError
from rolltap.core.settings import validated
from rolltap.sandbox.backends.dockerfile import text_of

Seconds = Annotated[float, Field(gt=0, allow_inf_nan=False)]
Variables = dict[Annotated[str, Field(pattern=r"^[A-Za-z_]\w*$")], Annotated[str, Field(pattern=r"^[^\x00]*$")]]
_FROM_HOST = re.compile(r"\$\{(?P<name>[^}:]+)(?::-(?P<default>.*))?\}")


class _Phase(BaseModel):
    network_mode: Literal["no-network", "public", "allowlist"] | None = None
    env: Variables = {}


class _Agent(_Phase):
    timeout_sec: Seconds | None = None


class _Verifier(_Phase):
    timeout_sec: Seconds = 600
    environment_mode: Literal["shared", "separate"] | None = None
    environment: dict[str, Any] | None = None
    collect: list[Any] = []


class _Environment(_Phase):
    build_timeout_sec: Seconds = 600
    docker_image: str | None = Field(default=None, pattern=r"^\w\S*$")
    workdir: str | None = Field(default=None, pattern="^/")
    os: str = "linux"
    gpus: int | None = None
    tpu: dict[str, Any] | None = None
    mcp_servers: list[Any] = []
    healthcheck: dict[str, Any] | None = None
    skills_dir: str | None = None


class HarborConfig(BaseModel):
    agent: _Agent = _Agent()
    verifier: _Verifier = _Verifier()
    environment: _Environment = _Environment()
    solution: _Phase = _Phase()
    steps: list[Any] | None = None

    def unsupported(self) -> Iterator[str]:
        """Name what the task asks for and no sandbox of ours gives, with or without an engine."""
        environment, verifier = self.environment, self.verifier
        phases = (self.agent, verifier, environment, self.solution)
        asked = {
            "several steps": self.steps,
            "MCP servers": environment.mcp_servers,
            "a GPU or TPU": environment.gpus or environment.tpu,
            f"the {environment.os} system": environment.os.lower() != "linux",
            "a service that keeps running (healthcheck)": environment.healthcheck,
            "a separate container for its verifier": verifier.environment_mode == "separate" or verifier.environment,
            "commands in its services (verifier.collect)": verifier.collect,
            "the network (allowlist)": any(phase.network_mode == "allowlist" for phase in phases),
        }
        yield from (name for name, wanted in asked.items() if wanted)
        for phase in phases:
            for value in phase.env.values():
                from_host = _FROM_HOST.fullmatch(value)
                if from_host and from_host["default"] is None:
                    yield f"the host's variable {from_host['name']}"


def variables(env: Mapping[str, str]) -> dict[str, str]:
    """Replace ${NAME:-default} by its default. The host's variables hold keys, which a task's code must not get."""
    values = {}
    for name, value in env.items():
        from_host = _FROM_HOST.fullmatch(value)
        values[name] = (from_host["default"] or "") if from_host else value
    return values


def read_config(path: Path) -> tuple[HarborConfig, dict[str, Any]]:
    text = text_of(path)
    try:
        data = tomllib.loads(text)
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        line = re.search(r"at line (\d+)", str(error))
        raise RolltapError(f"{path}:{line[1] if line else len(text.splitlines())}: not valid TOML: {error}") from None
    try:
        return validated(HarborConfig, data, ""), data
    except RolltapError as error:
        keys = str(error).partition(":")[0].split(".")
        raise RolltapError(f"{path}:{_line_of(keys, text)}: {error}") from None


def _line_of(keys: list[str], text: str) -> int:
    """Find the line that sets the longest leading part of a dotted key."""
    table: list[str] = []
    best_line = 1
    best_length = 0
    for number, line in enumerate(text.split("\n"), 1):
        header = re.match(r"\s*\[+\s*([\w.]+)", line)
        if header:
            here = table = header[1].split(".")
        else:
            key = line.partition("=")[0].strip().strip("\"'")
            here = [*table, *key.split(".")]
        if here == keys[: len(here)] and len(here) > best_length:
            best_line = number
            best_length = len(here)
    return best_line
