"""Record the user's own command as one episode. It runs as it would without rolltap: in place, with no sandbox."""

import asyncio
import os
import shutil
import signal
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, redirect_stdout, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from rolltap.core.errors import RolltapError, describe
from rolltap.harness.agents.presets import Preset
from rolltap.harness.agents.programs import missing
from rolltap.harness.agents.wiring import DEFAULT_ENV, addresses, filled
from rolltap.harness.blame import machine_fault
from rolltap.harness.gateway_client import Ended, Endpoint, GatewayClient, GatewayError
from rolltap.harness.tasks.base import Task
from rolltap.harness.tee import teeing
from rolltap.sandbox.paths import scratch_folder
from rolltap.sandbox.scratch import remove_abandoned
from rolltap.traces.types import Sampling, Score

# Each would win over the episode's key, or open more than the episode's routes.
_WITHHELD = ("ANTHROPIC_AUTH_TOKEN", "GOOGLE_API_KEY", "ROLLTAP_ADMIN_KEY")
_FROM_KEYBOARD = (signal.SIGINT, signal.SIGQUIT)
_STOPPING = (*_FROM_KEYBOARD, signal.SIGTERM, signal.SIGHUP)
_PASSED_ON = (*_STOPPING, signal.SIGUSR1, signal.SIGUSR2)


@dataclass(frozen=True)
class Recording:
    episode_id: str
    exit_code: int
    """As a shell gives it: 128 and the signal's number, if a signal ended the command."""
    ended: Ended | GatewayError
    scores: Sequence[Score] = ()
    unscored: str | None = None  # why it has no scores, though its task has verifiers


@dataclass(frozen=True)
class _Exit:
    code: int
    interrupted: bool  # rolltap was told to stop, so the outcome is not the policy's doing


def require_program(name: str) -> None:
    if not shutil.which(name):
        raise RolltapError(missing(name))


async def record(
    gateway: GatewayClient,
    argv: Sequence[str],
    preset: Preset | None,
    task: Task | None = None,
    sampling: Sampling | None = None,
) -> Recording:
    """Run a command as one episode, and score it if its task has verifiers.

    Only the program's name is recorded, since its arguments may hold secrets.
    """
    name = Path(argv[0]).name
    rules = [call.rule for call in preset.side_calls] if preset else []
    metadata = {"command": name}
    if task and task.split in ("validation", "heldout"):
        metadata["phase"] = task.split  # so that it is never trained on
    endpoint = await gateway.open(task.task_id if task else None, None, metadata, sampling, side_calls=rules)
    verifiers = task.verifiers if task else ()
    output = bytearray() if any(verifier.reads_answer for verifier in verifiers) else None
    began = time.monotonic()
    try:
        with nullcontext() if output is None else teeing(output) as stdout:
            exited = await _run_wired(argv, preset, endpoint, task, stdout)
    except OSError as error:
        detail = f"cannot start {name}: {describe(error)}"
        await gateway.end(endpoint.episode_id, "error", detail)
        raise RolltapError(detail) from error
    try:
        ended = await gateway.end(
            endpoint.episode_id,
            status="crashed" if exited.code else "done",
            detail=f"{name} exited with status {exited.code}" if exited.code else None,
            turns=bool(verifiers),
        )
        if task and ended.status != "error" and not exited.interrupted:
            folders = [Path.cwd(), Path(tempfile.gettempdir())]
            fault = await machine_fault(ended, time.monotonic() - began, folders)
            if fault:
                await gateway.give_up(endpoint.episode_id, fault)
                ended = replace(ended, status="error", detail=fault)
    except GatewayError as error:  # the command's status must still reach the caller
        return Recording(endpoint.episode_id, exited.code, error)
    recording = Recording(endpoint.episode_id, exited.code, ended)
    if not (task and verifiers) or ended.status == "error":
        return recording
    if exited.interrupted:
        return replace(recording, unscored="it was interrupted")
    return await _scored(recording, gateway, task, ended, output)


async def _scored(
    recording: Recording, gateway: GatewayClient, task: Task, ended: Ended, output: bytearray | None
) -> Recording:
    from rolltap.harness.command_task import score  # an unscored command need not wait for the verifiers to load

    printed = None if output is None else output.decode(errors="replace")
    with redirect_stdout(sys.stderr):  # standard output is the command's
        assessment = await score(task, recording.episode_id, ended, printed)
    try:
        await gateway.assess(recording.episode_id, assessment)
    except GatewayError as error:
        return replace(recording, unscored=str(error))
    return replace(recording, scores=assessment.scores)


async def _run_wired(
    argv: Sequence[str], preset: Preset | None, endpoint: Endpoint, task: Task | None, stdout: int | None
) -> _Exit:
    values = addresses(endpoint.root_url, endpoint.api_key)
    values["context_window"] = str(await endpoint.context_window())
    values["episode_id"] = endpoint.episode_id
    if task:
        values["task_id"] = task.task_id
    if task and task.instruction:
        values["instruction"] = task.instruction
    with _preset_home() if preset else nullcontext(Path.home()) as home:
        values["home"] = str(home)
        for name, text in (preset.files if preset else {}).items():
            (home / name).parent.mkdir(parents=True, exist_ok=True)
            (home / name).write_text(filled(text, values), encoding="utf-8")
        env = {name: value for name, value in os.environ.items() if name not in _WITHHELD}
        env |= {name: filled(value, values) for name, value in (DEFAULT_ENV | (preset.env if preset else {})).items()}
        return await _run([filled(part, values) for part in argv], env, stdout)


@contextmanager
def _preset_home() -> Iterator[Path]:
    """Make a home folder apart from the user's settings, and from /tmp, where an agent lets the model write."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "rolltap").absolute()
    cache.mkdir(parents=True, exist_ok=True)
    remove_abandoned(cache)
    with scratch_folder(parent=cache) as folder:
        yield folder


async def _run(argv: Sequence[str], env: Mapping[str, str], stdout: int | None) -> _Exit:
    loop = asyncio.get_running_loop()
    signals: asyncio.Queue[int] = asyncio.Queue()  # one may come before the command has started
    handlers = {number: signal.getsignal(number) for number in _PASSED_ON}
    handlers = {number: handler for number, handler in handlers.items() if handler != signal.SIG_IGN}  # as under nohup

    received: set[int] = set()

    def on_signal(number: int) -> None:
        received.add(number)
        signals.put_nowait(number)

    async def pass_on() -> None:
        while number := await signals.get():
            if not (number in _FROM_KEYBOARD and _has_keyboard()):  # else it has had it, and agents quit on a second
                with suppress(ProcessLookupError):
                    process.send_signal(number)

    for number in handlers:
        loop.add_signal_handler(number, on_signal, number)
    try:
        process = await asyncio.create_subprocess_exec(*argv, env=env, stdout=stdout, close_fds=False)
        passing = asyncio.create_task(pass_on())
        code = await process.wait()
        passing.cancel()
        return _Exit(128 - code if code < 0 else code, interrupted=not received.isdisjoint(_STOPPING))
    finally:
        for number, handler in handlers.items():
            loop.remove_signal_handler(number)
            signal.signal(number, handler)


def _has_keyboard() -> bool:
    """Whether this is the terminal's foreground job, all of whose processes get its signals."""
    try:
        with open("/dev/tty", "rb", buffering=0) as terminal:
            return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    except OSError:
        return False
