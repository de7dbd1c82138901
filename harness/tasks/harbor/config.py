"""A Harbor task's task.toml. Like Harbor, it accepts keys that it does not know."""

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
_FROM_HOST = re.compile(r"\$\{([^}:]+)(?::-(.*))?\}")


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
        """What no sandbox of ours gives, with or without an engine."""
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
        for value in (value for phase in phases for value in phase.env.values()):
            if (found := _FROM_HOST.fullmatch(value)) and found[2] is None:
                yield f"the host's variable {found[1]}"


def variables(env: Mapping[str, str]) -> dict[str, str]:
    """${NAME:-default} is its default. The host's variables hold keys, and a task's code must not get those."""
    return {name: found[2] or "" if (found := _FROM_HOST.fullmatch(value)) else value for name, value in env.items()}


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
        raise RolltapError(f"{path}:{_line_of(str(error).partition(':')[0].split('.'), text)}: {error}") from None


def _line_of(keys: list[str], text: str) -> int:
    """The line that sets the longest leading part of a dotted key."""
    table, best = list[str](), (0, 1)
    for number, line in enumerate(text.split("\n"), 1):
        if header := re.match(r"\s*\[+\s*([\w.]+)", line):
            here = table = header[1].split(".")
        else:
            here = [*table, *line.partition("=")[0].strip().strip("\"'").split(".")]
        if here == keys[: len(here)] and len(here) > best[0]:
            best = len(here), number
    return best[1]
