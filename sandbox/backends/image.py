"""The sandbox of one episode in an image.

The agent's commands share a container, so what it installs and starts is still there when its tests run. The tests do
not run in that container, where its servers could read them and forge their results. Each test command gets a new one,
made from a snapshot of the agent's, which shares only its loopback. A set-up script likewise has one before the agent.

An outside agent's program is mounted from the host, so it must run on the image's C library.

Known limits:
- A server is reached by its port, and never by a Unix socket or a signal from another container. The tests see neither
  its process nor what it writes after the agent has ended.
- An outside agent needs Python 3.5 or later in the image, or else the host's must run there.
- `sandbox.disk_mb` counts the workspace and the changes to the image together. Where rolltap cannot read the engine's
  storage, as under Docker without root, each has that limit, and files that only root can read are not counted in the
  workspace.
- Unless rolltap runs as root, the workspace's files lose their owners after `setup`, and again before the tests.
- The tests' copy of the workspace is open to root alone.
- `sandbox.ports` and `sandbox.hosts` are open only while a command runs.
- `rolltap rescore` skips an episode that left servers, or changed files outside its workspace.
"""

import asyncio
import functools
import os
import sys
from collections.abc import AsyncIterator, Callable, Iterator, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from rolltap.core.cancellation import run_uncancellable, shielded
from rolltap.sandbox.backends.container import Container, Snapshot, keeping_servers, reclaim
from rolltap.sandbox.backends.docker_cli import Engine
from rolltap.sandbox.backends.leftovers import new_name
from rolltap.sandbox.backends.root_changes import RootChanges
from rolltap.sandbox.backends.upgrades import upgraded_files
from rolltap.sandbox.base import Command, Mount, Outcome, Sandbox, SandboxError, SandboxSettings
from rolltap.sandbox.defaults import SandboxWithDefaults
from rolltap.sandbox.disk import NO_SPACE
from rolltap.sandbox.launch import SOCKETS, relay_arguments, wired
from rolltap.sandbox.network import Network, own_loopback
from rolltap.sandbox.paths import SCRIPTS, program_paths, scratch_folder
from rolltap.sandbox.places import misplaced
from rolltap.sandbox.supervise import NotStarted, announced

_RELAY = Mount(SCRIPTS / "relay.py", "/run/relay.py")
_IMAGES_OWN = {Path(name) for name in ("/usr", "/usr/local", "/bin", "/lib", "/etc")}
_CANNOT_RUN = 126
NO_RELAY = (
    "the image has no Python 3.5 or later, and this machine's does not run in it. An outside agent needs one to reach "
    "the gateway, as do sandbox.ports and sandbox.hosts. Install python3 in the image"
)

_LOOK_AROUND = """
echo "bash $(command -v bash)"
for python in python3 python "$1"; do
  "$python" -I -S -B /run/relay.py --check >/dev/null 2>&1 && echo "python $(command -v "$python")"
done
IFS=:
for folder in $PATH; do
  echo "folder $folder"
  for file in "$folder"/*; do echo "program ${file##*/}"; done
done
"""
# By their full paths, since a new program may be first on the PATH. No program of the image's own has changed.
_REMOVE_LOADED_UNASKED = """
lacks() { [ -f "$2" ] && ! [ -L "$2" ] && { /bin/grep -aq "$1" "$2"; [ $? = 1 ]; }; }
while IFS= read -r path; do
  case $path in
    *.pth) lacks 'import[[:space:]]' "$path" && continue ;;
    */entry_points.txt) lacks pytest11 "$path" && continue ;;
  esac
  set -- "$@" "$path"
  case $path in *.pyc) ;; *) echo "$path" ;; esac
  if [ $# -ge 200 ]; then /bin/rm -rf -- "$@" || exit; set --; fi
done
/bin/rm -rf -- "$@"
"""


@dataclass(frozen=True)
class Image:
    """An image that the engine has, and what a look inside it found."""

    id: str
    variables: frozenset[str]
    bash: str
    python: str | None
    """One that runs the relay: the image's own, or else the host's."""
    search_path: frozenset[str]
    programs: frozenset[str]


@functools.cache
def look_inside(engine: Engine, name: str, image_id: str, variables: frozenset[str]) -> Image:
    """Run an image once, to see what it has. Raises if no command could run in it."""
    mounts = [_RELAY, *_readable_mounts(program_paths(Path(sys.executable)))]
    try:
        said = engine.run_once(image_id, mounts, ["/bin/sh", "-c", _LOOK_AROUND, "sh", sys.executable])
    except SandboxError as error:
        raise SandboxError(f"the image {name} cannot run /bin/sh on this machine: {error}") from error
    found: dict[str, list[str]] = {"bash": [], "python": [], "folder": [], "program": []}
    for line in said.splitlines():
        kind, _, value = line.partition(" ")
        if kind in found and value:
            found[kind].append(value)
    if not found["bash"]:
        raise SandboxError(f"the image {name} has no bash on its PATH. Install bash in it")
    return Image(
        id=image_id,
        variables=variables,
        bash=found["bash"][0],
        python=next(iter(found["python"]), None),
        search_path=frozenset(found["folder"]),
        programs=frozenset(found["program"]),
    )


class ImageSandbox:
    """Its owner calls `end_setup`, then `agent_ended`, and `close`. No container runs before the first command."""

    def __init__(self, engine: Engine, image: Image, workdir: str, limits: SandboxSettings) -> None:
        self.name = engine.name
        self.workdir = workdir
        self.limits = limits
        self.has_relay = image.python is not None
        self.left_out: str | None = None
        """What of the agent's work outside the workspace did not reach the tests, and why."""
        self._engine = engine
        self._image = image
        self._pristine = Snapshot(image.id)  # as the agent finds it
        self._snapshot = self._pristine  # as the last container left it
        self._changes = RootChanges()  # between the two
        self._current: Container | None = None
        self._serving: list[Container] = []  # earlier ones, in which something still runs
        self._sockets: Path | None = None
        self._workspaces: set[Path] = set()
        self._has_run = False
        self._ended = False
        self._one_at_a_time = asyncio.Lock()
        self._resources = AsyncExitStack()

    @property
    def reaches_tests(self) -> bool:
        """Whether the tests get anything beside the workspace: changed files, or servers."""
        return bool(self._serving) or self._snapshot != self._pristine

    @property
    def workspace_is_all(self) -> bool:
        """Whether the workspace alone would give the same test results."""
        edited_hosts = self._snapshot.hosts != self._pristine.hosts
        return not (self._serving or edited_hosts or self._changes.beyond_agents_own)

    async def run(self, command: Command) -> Outcome:
        if command.pass_fds:
            raise SandboxError("a container cannot be handed descriptors, so function tests cannot run in an image")
        if not self._sockets:
            self._sockets = self._resources.enter_context(scratch_folder())
        run = self._run_test if self._ended else self._run_in_shared
        async with self._one_at_a_time, own_loopback(command, self.limits) as network:
            with _linked(network.sockets, self._sockets):
                return network.report(await run(command, network, Mount(self._sockets, SOCKETS)))

    async def end_setup(self) -> None:
        """Take all that has been done so far as part of the image."""
        await self._retire_current()
        await self._reclaim(list(self._workspaces))
        self._pristine = self._snapshot
        self._changes = RootChanges()
        self._has_run = False

    @asynccontextmanager
    async def agent_ended(self, allowed: Callable[[str], bool]) -> AsyncIterator[bool]:
        """Take the snapshot for the tests. Yields whether servers are left, which stand still during the block.

        They can write to the workspace afterwards, so whoever reads it must copy it now. `allowed` tells the image's
        programs that the task is about.
        """
        self._ended = True
        await self._retire_current()
        replaced = await run_uncancellable(lambda: self._replaced_program(allowed))
        if replaced:
            self._leave_out_changes(f"it changed {replaced}")
        paused = [container for container in self._serving if await container.pause()]
        await self._reclaim(list(self._workspaces))
        yield bool(paused)
        for container in paused:
            await container.unpause()

    async def close(self) -> None:
        """Remove every container and snapshot."""
        await self._resources.aclose()
        await self._reclaim(list(self._workspaces))

    def _replaced_program(self, allowed: Callable[[str], bool]) -> str | None:
        upgraded = upgraded_files(self._engine, self._pristine.image, self._changes.kinds)
        return self._changes.replaced_program(self._image.search_path, allowed, upgraded)

    def _leave_out_changes(self, cause: str) -> None:
        """Have later commands begin from the image as the agent found it."""
        self._snapshot = self._pristine
        self._changes = RootChanges()
        self.left_out = f"The agent's changes outside the workspace were left out, since {cause[:200]}"

    async def _run_in_shared(self, command: Command, network: Network, sockets: Mount) -> Outcome:
        argv, env = self._wired(command, network)
        argv = self._relayed(announced(keeping_servers(self._image.bash, argv)), network)
        mounts = [*self._mounts(command, network), _RELAY, sockets]
        self._workspaces.add(command.workspace)
        container = await self._shared_container(mounts)
        if container.overfull:
            return Outcome(exit_code=-1, stdout="", stderr="", exceeded="disk")
        try:
            outcome = await container.run(argv, env, command)
        except NotStarted as error:
            outcome = await self._run_again(container, error, argv, env, command)
        self._has_run = True
        return outcome

    async def _run_again(
        self, container: Container, error: NotStarted, argv: Sequence[str], env: Mapping[str, str], command: Command
    ) -> Outcome:
        """A command did not start. If earlier ones wrecked the container, that is a failure and not a fault."""
        if not self._has_run:
            raise error
        cause: SandboxError = error
        if not await container.is_running():
            try:
                await container.restart()
                return await container.run(argv, env, command)
            except SandboxError as again:
                cause = again
        await self._require_working_engine(cause)
        return Outcome(exit_code=_CANNOT_RUN, stdout="", stderr=f"the container can start no more commands: {cause}")

    async def _require_working_engine(self, error: SandboxError) -> None:
        """Raise `error` if the machine may have caused it."""
        if NO_SPACE.lower() in str(error).lower():
            raise error
        try:
            await run_uncancellable(lambda: self._engine.run_once(self._pristine.image, [], ["/bin/sh", "-c", ":"]))
        except SandboxError:
            raise error from None

    async def _shared_container(self, mounts: Sequence[Mount]) -> Container:
        """A running container can be given no more mounts, so a command that needs others gets its successor."""
        if self._current and not set(mounts) <= set(self._current.mounts):
            await self._retire_current()
        if not self._current:
            container = Container(self._engine, mounts, self.limits)
            self._resources.push_async_callback(container.remove)
            await container.start(self._snapshot, self._image.bash, await self._owner_of_loopback())
            self._current = container
        return self._current

    async def _owner_of_loopback(self) -> Container | None:
        for container in self._serving:
            if await container.is_running():
                return container
        return None

    async def _retire_current(self) -> None:
        """Take a snapshot of the shared container. It goes on running only if it has servers."""
        container, self._current = self._current, None
        if not container:
            return
        serves = await container.has_servers()
        if not serves:
            await container.kill()
        paused = serves and await container.pause()
        try:
            await self._take_snapshot(container)
        except SandboxError as error:
            if not self._ended:
                raise
            await self._require_working_engine(error)
            self._leave_out_changes(f"the engine could not save them: {error}")
        if paused:
            await container.unpause()
            self._serving.append(container)

    async def _take_snapshot(self, container: Container) -> None:
        if container.overfull:
            return self._leave_out_changes("it went over the limit on disk")
        self._snapshot = replace(self._snapshot, hosts=container.hosts())
        diff = await container.diff()
        targets = [mount.target for mount in container.mounts]
        own = RootChanges()
        own.add(diff, targets)
        if not own.ends:
            return
        snapshot = f"localhost/{new_name(self._engine.program)}"
        self._resources.push_async_callback(run_uncancellable, lambda: self._engine.remove_image(snapshot))
        await container.commit(snapshot)
        self._snapshot = replace(self._snapshot, image=snapshot)
        self._changes.add(diff, targets, container.is_folder)

    async def _run_test(self, command: Command, network: Network, sockets: Mount) -> Outcome:
        mounts = self._mounts(command, network)
        if network.sockets:
            mounts += [_RELAY, sockets]
        if not command.pristine:
            in_the_way = self._changes.in_the_way(mount.target for mount in mounts)
            if in_the_way:
                self._leave_out_changes(f"it made {in_the_way}, where the tests' files go")
        snapshot = self._pristine if command.pristine else self._snapshot
        beside = None if command.pristine else await self._owner_of_loopback()
        argv, env = self._wired(command, network)
        argv = self._relayed(announced(argv), network)
        container = Container(self._engine, mounts, self.limits)
        try:
            await container.start(snapshot, self._image.bash, beside)
            if snapshot != self._pristine:
                await self._remove_loaded_unasked(container, env)
            return await container.run(argv, env, command)
        finally:
            await shielded(container.remove())
            await self._reclaim(command.writable)

    async def _remove_loaded_unasked(self, container: Container, env: Mapping[str, str]) -> None:
        search_path = {*self._image.search_path, *env.get("PATH", "").split(":")}
        paths = list(self._changes.loaded_unasked(self._image.programs, search_path, self.workdir))
        if not paths:
            return
        listed = "".join(f"{path}\n" for path in paths).encode(errors="surrogateescape")
        removed = sorted((await container.shell(_REMOVE_LOADED_UNASKED, stdin=listed, seconds=120)).splitlines())
        if removed:
            self.left_out = f"New files that would be loaded unasked were left out, such as {removed[0][:200]}"

    async def _reclaim(self, folders: Sequence[Path]) -> None:
        await run_uncancellable(lambda: reclaim(self._engine, self._image.id, folders))

    def _wired(self, command: Command, network: Network) -> tuple[list[str], dict[str, str]]:
        """Return the command's arguments and variables. The image's own variables win over our defaults."""
        argv, usual = wired(command, network, "/root")
        defaults = {"TMPDIR": "/tmp", "USER": "root"}
        if os.geteuid() != 0 and not self._engine.rootless:
            defaults["SUDO_UID"] = str(os.geteuid())  # or git, as root, would refuse this user's repository
        images_own = {"PATH", *self._image.variables} - {*command.env, *network.env}
        env = {**usual, **{name: value for name, value in defaults.items() if name not in command.env}}
        return argv, {name: value for name, value in env.items() if name not in images_own}

    def _relayed(self, argv: list[str], network: Network) -> list[str]:
        if not network.sockets:
            return argv
        if not self._image.python:
            raise SandboxError(NO_RELAY)
        return [self._image.python, "-I", "-S", "-B", _RELAY.target, *relay_arguments(network), *argv]

    def _mounts(self, command: Command, network: Network) -> list[Mount]:
        mounts = [Mount(command.workspace, command.workdir or self.workdir, writable=True), *command.mounts]
        readable = list(command.readable)
        if network.sockets and self._image.python == sys.executable:
            readable += program_paths(Path(sys.executable))
        hosts = _readable_mounts(readable)
        fault = misplaced([mount.target for mount in mounts], [mount.source for mount in hosts])
        if fault:
            raise SandboxError(fault)
        return [*mounts, *hosts]


def image_of(sandbox: Sandbox) -> ImageSandbox | None:
    """Find the image's sandbox under its wrappers, if the task runs in an image."""
    while isinstance(sandbox, SandboxWithDefaults):
        sandbox = sandbox.sandbox
    return sandbox if isinstance(sandbox, ImageSandbox) else None


def _readable_mounts(paths: Sequence[Path]) -> list[Mount]:
    """Mount the outermost of the host's paths. Its /usr/bin/python3 and the like must not replace the image's."""
    wanted = {path for path in paths if path not in _IMAGES_OWN and path.parent not in (Path("/bin"), Path("/usr/bin"))}
    return [Mount(path, str(path)) for path in sorted(wanted) if wanted.isdisjoint(path.parents)]


@contextmanager
def _linked(sockets: Mapping[int, Path], folder: Path) -> Iterator[None]:
    """Put a command's sockets in the folder that the container has mounted, for as long as it runs."""
    links = {folder / f"{port}.sock": socket for port, socket in sockets.items()}
    try:
        for link, socket in links.items():
            link.hardlink_to(socket)
        yield
    finally:
        for link in links:
            link.unlink(missing_ok=True)
