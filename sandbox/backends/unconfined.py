"""No isolation at all. Never chosen unless the settings name it."""

from rolltap.sandbox.base import Command, Outcome, SandboxSettings
from rolltap.sandbox.launch import wired
from rolltap.sandbox.network import shared_loopback
from rolltap.sandbox.paths import scratch_folder
from rolltap.sandbox.places import refuse_fixed_paths
from rolltap.sandbox.supervise import Launch, announced, kill_group, supervise, tree


class Unconfined:
    name = "unconfined"

    def __init__(self, limits: SandboxSettings) -> None:
        self.limits = limits

    async def run(self, command: Command) -> Outcome:
        refuse_fixed_paths(command, self.name)
        # It reaches every host without a proxy.
        async with shared_loopback(command, self.limits.model_copy(update={"hosts": ()})) as network:
            with scratch_folder() as home:
                argv, env = wired(command, network, home)
                launch = Launch(announced(argv), env, tree, sweep=kill_group, scratch=[home])
                return await supervise(launch, command, self.limits, cwd=command.workspace)
