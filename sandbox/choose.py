"""Pick the strongest sandbox that works on this machine, by trying it."""

import asyncio
import os
import sys
from collections.abc import Callable

from rolltap.core.errors import describe
from rolltap.sandbox.backends.bubblewrap import Bubblewrap
from rolltap.sandbox.backends.landlock import Landlock
from rolltap.sandbox.backends.unconfined import Unconfined
from rolltap.sandbox.base import Command, Sandbox, SandboxError, SandboxSettings
from rolltap.sandbox.open_files import raise_open_file_limit
from rolltap.sandbox.paths import scratch_folder
from rolltap.sandbox.scratch import remove_abandoned


async def choose_sandbox(settings: SandboxSettings, say: Callable[[str], None]) -> Sandbox:
    """Choose a sandbox, and say which it is and why not a stronger one. What killed runs left is removed first."""
    await asyncio.to_thread(remove_abandoned)
    raise_open_file_limit()
    if settings.kind == "unconfined":
        say("sandbox: unconfined. Model-written code runs with all your rights.")
        return Unconfined(settings)
    candidates: list[tuple[str, Callable[[], Sandbox]]] = [
        ("bubblewrap", lambda: Bubblewrap(settings, as_root=False)),
        ("landlock", lambda: Landlock(settings)),
    ]
    if os.geteuid() == 0:
        candidates.insert(0, ("bubblewrap", lambda: Bubblewrap(settings, as_root=True)))
    faults: dict[str, str] = {}
    for name, build in candidates:
        if settings.kind not in ("auto", name):
            continue
        try:
            sandbox = build()
            await _try_out(sandbox)
        except (SandboxError, OSError) as error:
            faults[name] = describe(error)
            continue
        why_not_stronger = "".join(f" ({other}: {why})" for other, why in faults.items() if other != name)
        say(f"sandbox: {name}{why_not_stronger}")
        if name == "landlock" and settings.ports:
            say("sandbox.ports: Landlock filters by number, so these ports are open on other machines too")
        return sandbox
    causes = "; ".join(f"{name}: {why}" for name, why in faults.items())
    raise SandboxError(f"no sandbox works here ({causes}). To run model-written code without one, choose unconfined.")


async def _try_out(sandbox: Sandbox) -> None:
    with scratch_folder() as workspace:
        outcome = await sandbox.run(Command([sys.executable, "-I", "-c", "import json; open('x', 'w')"], workspace, 60))
    if outcome.exit_code != 0:
        raise SandboxError(f"Python does not run inside it: {outcome.exceeded or outcome.stderr[-300:]}")
