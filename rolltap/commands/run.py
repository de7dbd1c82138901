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

from rolltap.commands.route_flags import (
    RouteFlags,
    SecretFlags,
    UpstreamFlag,
    UpstreamKeyFlag,
    inherited_upstream,
    parse_routes,
    parse_upstream,
)
from rolltap.commands.traces import LIVE
from rolltap.core.errors import RolltapError
from rolltap.core.terminal import counted, printable, warn

if TYPE_CHECKING:
    from rolltap.gateway.settings import GatewaySettings
    from rolltap.harness.agents.presets import Preset
    from rolltap.harness.record_command import Recording
    from rolltap.harness.tasks.base import Task
    from rolltap.traces.types import Sampling

DEFAULT_GATEWAY = "http://127.0.0.1:8000"
TASK_TEMPERATURE = 1.0  # the default of rollout.temperature, which stored episodes must match
CONTEXT = {"allow_interspersed_args": False}  # all after the program's name is the program's


def run(
    command: Annotated[list[str], Argument(metavar="-- COMMAND...", help="It runs here, with no sandbox.")],
    preset: Annotated[str | None, Option(help="Set up a known agent, such as codex or claude-code.")] = None,
    task: Annotated[str | None, Option(metavar="ID", help="Episodes of one task form a group, for training.")] = None,
    tasks: Annotated[Path | None, Option(help="With --task: a task file that holds its row.")] = None,
    instruction: Annotated[str | None, Option(help="With --task: the text for {instruction} in the command.")] = None,
    reward: Annotated[
        str | None, Option(help="With --task: a number, or file.py:name, which scores what the command prints.")
    ] = None,
    temperature: Annotated[
        float | None,
        Option(min=0, max=2, help="Sample at this, and with top_p 1, whatever the agent asks. With --task it is 1."),
    ] = None,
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
    route: RouteFlags = None,
    upstream: UpstreamFlag = None,
    upstream_key_env: UpstreamKeyFlag = None,
    secret: SecretFlags = None,
) -> None:
    """Record any command as one episode, by setting its base URLs and keys."""
    from rolltap.core.settings import validated
    from rolltap.gateway.settings import GatewaySettings
    from rolltap.harness.agents.presets import presets, unknown_preset
    from rolltap.harness.record_command import require_program
    from rolltap.traces.types import Sampling

    loading = {"adapter": adapter, "device": device, "dtype": dtype, "context_window": context_window, "family": family}
    loading = {key: value for key, value in loading.items() if value is not None}
    if model and gateway:
        raise RolltapError("--model starts a gateway and --gateway names a running one. Give one of the two.")
    serving = {"engine": engine, "engine_kind": engine_kind, "traces": traces, "route": route, "secret": secret}
    serving |= {"upstream": upstream, "upstream_key_env": upstream_key_env}
    given = [*loading, *(flag for flag, value in serving.items() if value)]
    if given and not model:
        raise RolltapError(f"--{given[0].replace('_', '-')} needs --model: a running gateway has its own settings")
    if preset is not None and preset not in presets():
        raise RolltapError(f"--preset: {unknown_preset(preset)}")
    require_program(command[0])
    assigned = _task(task, tasks, instruction, reward, command)
    if assigned and temperature is None:
        temperature = TASK_TEMPERATURE
    sampling = None if temperature is None else Sampling(temperature=temperature, top_p=1.0)

    target: GatewaySettings | str = (gateway or DEFAULT_GATEWAY).rstrip("/").removesuffix("/v1")
    if model:
        passed_on = parse_upstream(upstream, upstream_key_env)
        if upstream is None and preset is None:  # under a preset the model runs commands, and could spend the key
            passed_on = inherited_upstream()
        options = {
            "model": {"name": model} | loading,
            "engine": {"kind": engine_kind or ("vllm" if engine else "embedded"), "url": engine},
            "routes": parse_routes(route or ()),
            "upstream": passed_on,
            "secrets": secret or (),
            "port": 0,
            "traces": traces or LIVE,
            "admin_key": secrets.token_urlsafe(24),
        }
        target = validated(GatewaySettings, options, "")
    elif gateway and not gateway.startswith(("http://", "https://")):
        raise RolltapError(f"--gateway: expected a URL such as {DEFAULT_GATEWAY}, found {gateway!r}")
    recording = asyncio.run(_record(target, command, presets()[preset] if preset else None, assigned, sampling))
    raise Exit(_report(recording))


def _task(
    task_id: str | None, file: Path | None, instruction: str | None, reward: str | None, command: list[str]
) -> "Task | None":
    if task_id is None:
        for flag, value in {"--tasks": file, "--instruction": instruction, "--reward": reward}.items():
            if value is not None:
                raise RolltapError(f"{flag} needs --task ID: training compares the episodes of one task")
        return None
    from rolltap.harness.agents.wiring import require_text_stays_text
    from rolltap.harness.command_task import load_task

    try:
        require_text_stays_text(command, files={})
    except ValueError:
        raise RolltapError(
            "the command would run {instruction} or {task_id} as code. "
            """Give it as an argument of its own, as in: sh -c 'agent "$1"' sh {instruction}"""
        ) from None
    task = load_task(task_id, file, instruction, reward)
    if not task.instruction and any("{instruction}" in part for part in command):
        raise RolltapError(
            f"the command holds {{instruction}}, and task {task_id!r} has none. Give --instruction TEXT."
        )
    return task


async def _record(
    target: "GatewaySettings | str",
    command: list[str],
    preset: "Preset | None",
    task: "Task | None",
    sampling: "Sampling | None",
) -> "Recording":
    from rolltap.harness.gateway_client import GatewayClient, NoGateway, http_session
    from rolltap.harness.record_command import record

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
            return await record(client, command, preset, task, sampling)
        except NoGateway as error:
            advice = "Start one with `rolltap serve`, name another with --gateway, or give --model."
            raise RolltapError(f"{error}. {advice}") from error


def _report(recording: "Recording") -> int:
    """On standard error, since standard output is the command's. Returns the exit status."""
    from rolltap.traces.rewards import reward_of

    ended = recording.ended
    if isinstance(ended, RolltapError):
        warn(f"episode {recording.episode_id} is left open: {ended}")
        return recording.exit_code
    if ended.status == "error":
        warn(f"episode {recording.episode_id}: {ended.detail}")
    if recording.unscored:
        warn(f"episode {recording.episode_id} has no score: {recording.unscored}")
    for score in recording.scores:
        if score.value is None:
            warn(f"episode {recording.episode_id} has no score: {score.evidence}")
    if ended.calls:
        reward = reward_of(recording.scores)
        recorded = counted(ended.calls, "call") + ("" if reward is None else f", with reward {reward:g}")
        show = shlex.join(["rolltap", "traces", "show", ended.traces or "TRACE_FOLDER", recording.episode_id])
        print(printable(f"recorded {recorded}. To look: {show}"), file=sys.stderr)
    return recording.exit_code
