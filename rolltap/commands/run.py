"""`rolltap run`."""

import asyncio
import os
import secrets
import shlex
import sys
from contextlib import AsyncExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Exit, Option

from rolltap.commands.traces import LIVE
from rolltap.traces.display import printable, warn
from rolltap.traces.errors import RolltapError

if TYPE_CHECKING:
    from rolltap.gateway.settings import GatewaySettings
    from rolltap.harness.agents.presets import Preset
    from rolltap.harness.record import Recording

DEFAULT_GATEWAY = "http://127.0.0.1:8000"
CONTEXT = {"allow_interspersed_args": False}  # all after the program's name is the program's


def run(
    command: Annotated[list[str], Argument(metavar="-- COMMAND...", help="It runs here, with no sandbox.")],
    preset: Annotated[str | None, Option(help="Set up a known agent, such as codex or claude-code.")] = None,
    gateway: Annotated[str | None, Option(help="A running gateway's URL.", show_default=DEFAULT_GATEWAY)] = None,
    model: Annotated[str | None, Option(help="Start a gateway for this command alone, with this model.")] = None,
    adapter: Annotated[Path | None, Option(help="With --model: as for serve.")] = None,
    engine: Annotated[list[str] | None, Option(help="With --model: as for serve.")] = None,
    engine_kind: Annotated[str | None, Option(help="With --model: as for serve.")] = None,
    device: Annotated[str | None, Option(help="With --model: as for serve.")] = None,
    dtype: Annotated[str | None, Option(help="With --model: as for serve.")] = None,
    context_window: Annotated[int | None, Option(help="With --model: as for serve.")] = None,
    family: Annotated[str | None, Option(help="With --model: as for serve.")] = None,
    traces: Annotated[Path | None, Option(help="With --model: as for serve.", show_default=str(LIVE))] = None,
) -> None:
    """Record any command as one episode, by setting its base URLs and keys."""
    from rolltap.gateway.settings import GatewaySettings
    from rolltap.harness.agents.presets import presets, unknown_preset
    from rolltap.harness.record import require_program
    from rolltap.traces.settings import validated

    loading = {"adapter": adapter, "device": device, "dtype": dtype, "context_window": context_window, "family": family}
    loading = {key: value for key, value in loading.items() if value is not None}
    if model and gateway:
        raise RolltapError("--model starts a gateway and --gateway names a running one. Give one of the two.")
    given = [*loading, *(k for k, v in {"engine": engine, "engine_kind": engine_kind, "traces": traces}.items() if v)]
    if given and not model:
        raise RolltapError(f"--{given[0].replace('_', '-')} needs --model: a running gateway has its own settings")
    if preset is not None and preset not in presets():
        raise RolltapError(f"--preset: {unknown_preset(preset)}")
    require_program(command[0])

    target: GatewaySettings | str = (gateway or DEFAULT_GATEWAY).rstrip("/").removesuffix("/v1")
    if model:
        options = {
            "model": {"name": model} | loading,
            "engine": {"kind": engine_kind or ("vllm" if engine else "embedded"), "url": engine},
            "port": 0,
            "traces": traces or LIVE,
            "admin_key": secrets.token_urlsafe(24),
        }
        target = validated(GatewaySettings, options, "")
    elif gateway and not gateway.startswith(("http://", "https://")):
        raise RolltapError(f"--gateway: expected a URL such as {DEFAULT_GATEWAY}, found {gateway!r}")
    recording = asyncio.run(_record(target, command, presets()[preset] if preset else None))
    raise Exit(_report(recording))


async def _record(target: "GatewaySettings | str", command: list[str], preset: "Preset | None") -> "Recording":
    from rolltap.harness.client import GatewayClient, NoGateway, http_session
    from rolltap.harness.record import record

    async with AsyncExitStack() as stack:
        if isinstance(target, str):
            url, key = target, os.environ.get("ROLLTAP_ADMIN_KEY", "").strip()
        else:
            from rolltap.gateway.process import gateway_process

            target.traces.mkdir(parents=True, exist_ok=True)
            url = await stack.enter_async_context(gateway_process(target, target.traces / "gateway.log"))
            key = target.admin_key or ""
        client = GatewayClient(await stack.enter_async_context(http_session()), url, key)
        try:
            return await record(client, command, preset)
        except NoGateway as error:
            advice = "Start one with `rolltap serve`, name another with --gateway, or give --model."
            raise RolltapError(f"{error}. {advice}") from error


def _report(recording: "Recording") -> int:
    """On standard error, since standard output is the command's. Returns the exit status."""
    ended = recording.ended
    if isinstance(ended, RolltapError):
        warn(f"episode {recording.episode_id} is left open: {ended}")
        return recording.exit_code
    if ended.status == "error":
        warn(f"episode {recording.episode_id}: {ended.detail}")
    if ended.calls:
        show = shlex.join(["rolltap", "traces", "show", ended.traces or "TRACE_FOLDER", recording.episode_id])
        print(printable(f"recorded {ended.calls} call{'s' * (ended.calls > 1)}. To look: {show}"), file=sys.stderr)
    return recording.exit_code
