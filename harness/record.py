"""Record the user's own command as one episode. It runs as it would without rolltap: in place, with no sandbox."""

import asyncio
import os
import shutil
import signal
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from rolltap.harness.agents.presets import Preset
from rolltap.harness.agents.programs import missing
from rolltap.harness.agents.wiring import DEFAULT_ENV, addresses, filled
from rolltap.harness.client import Ended, Endpoint, GatewayClient, GatewayError
from rolltap.traces.errors import RolltapError, describe

# Each would win over the episode's key, or open more than the episode's routes.
_WITHHELD = ("ANTHROPIC_AUTH_TOKEN", "GOOGLE_API_KEY", "ROLLTAP_ADMIN_KEY")
_FROM_KEYBOARD = (signal.SIGINT, signal.SIGQUIT)
_PASSED_ON = (*_FROM_KEYBOARD, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)


@dataclass(frozen=True)
class Recording:
    episode_id: str
    exit_code: int
    """As a shell gives it: 128 and the signal's number, if a signal ended the command."""
    ended: Ended | GatewayError


def require_program(name: str) -> None:
    if not shutil.which(name):
        raise RolltapError(missing(name))


async def record(gateway: GatewayClient, argv: Sequence[str], preset: Preset | None) -> Recording:
    """Only the program's name is recorded, since its arguments may hold secrets."""
    name = Path(argv[0]).name
    rules = [call.rule for call in preset.side_calls] if preset else []
    endpoint = await gateway.open(None, None, {"command": name}, side_calls=rules)
    try:
        code = await _run_wired(argv, preset, endpoint)
    except OSError as error:
        detail = f"cannot start {name}: {describe(error)}"
        await gateway.end(endpoint.episode_id, "error", detail)
        raise RolltapError(detail) from error
    try:
        ended = await gateway.end(
            endpoint.episode_id, "crashed" if code else "done", f"{name} exited with status {code}" if code else None
        )
    except GatewayError as error:  # the command's status must still reach the caller
        return Recording(endpoint.episode_id, code, error)
    return Recording(endpoint.episode_id, code, ended)


async def _run_wired(argv: Sequence[str], preset: Preset | None, endpoint: Endpoint) -> int:
    values = addresses(endpoint.root_url, endpoint.api_key) | {"context_window": str(await endpoint.context_window())}
    with _preset_home() if preset else nullcontext(Path.home()) as home:
        values["home"] = str(home)
        for name, text in (preset.files if preset else {}).items():
            (home / name).parent.mkdir(parents=True, exist_ok=True)
            (home / name).write_text(filled(text, values), encoding="utf-8")
        env = {name: value for name, value in os.environ.items() if name not in _WITHHELD}
        env |= {name: filled(value, values) for name, value in (DEFAULT_ENV | (preset.env if preset else {})).items()}
        return await _run([filled(part, values) for part in argv], env)


@contextmanager
def _preset_home() -> Iterator[Path]:
    """Apart from the user's own settings, and from /tmp, where an agent's own sandbox lets the model write."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "rolltap").absolute()
    cache.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(prefix="home-", dir=cache, ignore_cleanup_errors=True) as folder:
        yield Path(folder)


async def _run(argv: Sequence[str], env: Mapping[str, str]) -> int:
    loop = asyncio.get_running_loop()
    signals: asyncio.Queue[int] = asyncio.Queue()  # one may come before the command has started
    handlers = {number: signal.getsignal(number) for number in _PASSED_ON}
    handlers = {number: handler for number, handler in handlers.items() if handler != signal.SIG_IGN}  # as under nohup

    async def pass_on() -> None:
        while number := await signals.get():
            if not (number in _FROM_KEYBOARD and _has_keyboard()):  # else it has had it, and agents quit on a second
                with suppress(ProcessLookupError):
                    process.send_signal(number)

    for number in handlers:
        loop.add_signal_handler(number, signals.put_nowait, number)
    try:
        process = await asyncio.create_subprocess_exec(*argv, env=env, close_fds=False)
        passing = asyncio.create_task(pass_on())
        code = await process.wait()
        passing.cancel()
        return 128 - code if code < 0 else code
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
