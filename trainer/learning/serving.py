"""The gateway that the traffic reaches.

Validation has a gateway of its own, so this one never holds weights that have not passed, and never waits for them.
"""

import os
import secrets
import time
import traceback
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn, Self

import psutil

from rolltap.core.disk import atomic_write
from rolltap.core.errors import RolltapError, describe
from rolltap.core.terminal import say
from rolltap.core.user_files import read_text
from rolltap.gateway.child import child
from rolltap.gateway.http.auth import is_loopback
from rolltap.gateway.serve import SHUTDOWN_SECONDS, bound
from rolltap.gateway.settings import EngineSettings, LearningSettings
from rolltap.gateway.versions.record import changing_versions, read_versions
from rolltap.orchestrator.collector import gateway_settings, masking_secrets
from rolltap.orchestrator.run import Run
from rolltap.orchestrator.secrets import with_secrets

IDLE_SECONDS = 1
SCORE_KEY_FILE = "score.key"
_VARIABLES = {"admin_key": "ROLLTAP_ADMIN_KEY", "score_key": "ROLLTAP_SCORE_KEY", "agent_key": "ROLLTAP_AGENT_KEY"}


class GatewayDied(RolltapError):
    """Nothing serves the traffic any more."""


@dataclass(frozen=True)
class Address:
    """Where the gateway listens, and the keys that the environment gives it, by their settings' names."""

    host: str
    port: int
    keys: dict[str, str]

    @classmethod
    def checked(cls, host: str, port: int) -> Self:
        given = {setting: os.environ.get(variable, "").strip() for setting, variable in _VARIABLES.items()}
        keys = {setting: key for setting, key in given.items() if key}
        if "agent_key" in keys and list(keys.values()).count(keys["agent_key"]) > 1:
            raise RolltapError("ROLLTAP_AGENT_KEY is the same as another key, so agents could score themselves")
        if not is_loopback(host) and not keys.keys() & {"agent_key", "admin_key"}:
            raise RolltapError(f"{host} is open to other machines, so set ROLLTAP_AGENT_KEY first")
        bound(host, port).close()
        return cls(host, port, keys)


@dataclass(frozen=True)
class Serving:
    run: Path
    log: Path
    pid: int

    def require_alive(self) -> None:
        with suppress(psutil.NoSuchProcess):
            if psutil.Process(self.pid).status() != psutil.STATUS_ZOMBIE:
                return
        raise GatewayDied(f"the gateway has died; see {self.log}. The same command resumes.")

    def go_on_alone(self, reason: str, follow_traffic: Callable[[], None] = lambda: None) -> NoReturn:
        """Say why training has stopped, and serve until Ctrl-C."""
        say(f"training has stopped: {reason.rstrip('.')}. Serving goes on. The same command resumes both.")
        reported = None
        while True:
            self.require_alive()
            try:
                with changing_versions(self.run) as versions:
                    versions.stopped = reason
                follow_traffic()
            except Exception as error:
                if describe(error) != reported:
                    reported = describe(error)
                    say(f"warning: live rewards are not being followed: {reported}")
            time.sleep(IDLE_SECONDS)


@asynccontextmanager
async def serving(run: Run, engine: EngineSettings, address: Address) -> AsyncIterator[Serving]:
    """Start the gateway on the versions that the run's versions.json names."""
    config = with_secrets(run.config)
    assert config.learn
    keys = dict(address.keys)
    if "score_key" not in keys:
        keys["score_key"] = _stored_score_key(run.folder)
        say(f"scores need the key in {run.folder / SCORE_KEY_FILE}")
    learning = LearningSettings(
        run=run.folder.absolute(),
        engines=config.learn.engines,
        canary_share=config.learn.canary_share,
        temperature=config.rollout.temperature,
        side_calls=tuple((rule.model, rule.phrase) for rule in run.agent.side_calls),
    )
    settings = gateway_settings(run, engine=engine, host=address.host, port=address.port, learning=learning, **keys)
    log = run.folder / "serving.log"
    async with AsyncExitStack() as stack:
        errors = stack.enter_context(log.open("ab"))
        with masking_secrets(config, settings) as settings:
            gateway = await stack.enter_async_context(child(settings, stop_seconds=3 * SHUTDOWN_SECONDS, log=errors))
        url = await gateway.url(if_dead=f"the gateway died as it started; see {log}")
        say(
            f"serving version {read_versions(run.folder).serving.number} of {config.model.name} at {url}/v1, "
            f"at temperature {config.rollout.temperature:g}; learning in {run.folder}"
        )
        yield Serving(run.folder, log, gateway.process.pid)


def reason_of(error: Exception) -> str:
    """Describe an error that stops the training. One that no user could mend also prints its traceback."""
    if isinstance(error, GatewayDied):
        raise error
    if not isinstance(error, RolltapError):
        traceback.print_exception(error)
    return describe(error)


def _stored_score_key(folder: Path) -> str:
    """Read the run's own score key, or make one. It must outlast a restart."""
    path = folder / SCORE_KEY_FILE
    if not path.exists():
        with atomic_write(path, private=True) as partial:
            partial.write_text(secrets.token_urlsafe(24))
    key = read_text(path).strip()
    if not key:
        raise RolltapError(f"{path} is empty. Delete it to get a new key, or set ROLLTAP_SCORE_KEY.")
    return key
