"""No isolation at all. Never chosen unless the settings name it."""

from rolltap.sandbox.base import Command, Outcome, SandboxSettings
from rolltap.sandbox.launching import host_port, with_port
from rolltap.sandbox.paths import scratch_folder
from rolltap.sandbox.places import refuse_fixed_paths
from rolltap.sandbox.supervise import Launch, announced, kill_group, supervise, tree


class Unconfined:
    name = "unconfined"

    def __init__(self, limits: SandboxSettings) -> None:
        self.limits = limits

    async def run(self, command: Command) -> Outcome:
        refuse_fixed_paths(command, self.name)
        async with host_port(command.bridge) as port:
            with scratch_folder() as home:
                argv, env = with_port(command, port, home)
                launch = Launch(announced(argv), env, tree, sweep=kill_group, scratch=[home])
                return await supervise(launch, command, self.limits, cwd=command.workspace)
