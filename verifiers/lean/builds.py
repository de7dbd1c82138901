"""What is compiled from trusted text alone, once for many proofs: our program, and each task's statement."""

import asyncio
from collections import OrderedDict
from collections.abc import Sequence
from importlib.resources import files
from weakref import WeakValueDictionary

from rolltap.core.errors import RolltapError
from rolltap.sandbox.base import Command, Outcome, Sandbox
from rolltap.sandbox.paths import scratch_folder
from rolltap.verifiers.lean.statement import PROOF_FILE, Statement
from rolltap.verifiers.lean.toolchain import HOW_TO_GET, Toolchain

COMPILED = "Proof.olean"
BUILD_SECONDS = 600
KEPT_BYTES = 128 << 20

_Key = tuple[Toolchain, str]


def compile_command(toolchain: Toolchain) -> list[str]:
    """Return the command that compiles a statement or a proof: as one module, since private names hold its name."""
    return [toolchain.program("lean"), "-j1", "-o", COMPILED, PROOF_FILE]


def complaint(outcome: Outcome) -> str:
    """Say why a command failed: its output, from the first error on if there is one."""
    if outcome.exceeded:
        return f"over the limit on {outcome.exceeded}"
    text = (outcome.stdout + outcome.stderr).strip()
    start = text.rfind("\n", 0, max(text.find(": error"), 0)) + 1
    return text[start : start + 2000] or f"it ended with status {outcome.exit_code}"


class Builds:
    """An LRU cache of builds. It is kept in memory, where no sandbox can reach it."""

    def __init__(self) -> None:
        self._kept: OrderedDict[_Key, bytes] = OrderedDict()
        self._bytes = 0
        self._locks: WeakValueDictionary[tuple[_Key, object], asyncio.Lock] = WeakValueDictionary()

    async def program(self, toolchain: Toolchain, sandbox: Sandbox) -> bytes:
        """Build the proof checker as native code: Lean's interpreter would hold a second copy of each library."""
        source = files(__package__).joinpath("Proofs.lean").read_text(encoding="utf-8")
        linking = ["-lleanshared", f"-Wl,-rpath,{toolchain.prefix / 'lib' / 'lean'}"]
        steps = [
            [toolchain.program("lean"), "-j1", "-c", "proofs.c", PROOF_FILE],
            [toolchain.program("leanc"), "-o", "proofs", "proofs.c", *linking],
        ]
        fault = f"the proof checker does not build with {toolchain.prefix}. {HOW_TO_GET}"
        return await self._built((toolchain, source), sandbox, steps, output="proofs", fault=fault)

    async def statement(self, toolchain: Toolchain, sandbox: Sandbox, statement: Statement) -> bytes:
        fault = f"the task's theorem {statement.name} does not compile. Correct its `theorem` or `header`"
        strict = [*compile_command(toolchain), "-DrelaxedAutoImplicit=false"]  # or a misspelt name is a new variable
        return await self._built((toolchain, statement.start), sandbox, [strict], output=COMPILED, fault=fault)

    async def _built(self, key: _Key, sandbox: Sandbox, steps: Sequence[list[str]], output: str, fault: str) -> bytes:
        async with self._locks.setdefault((key, asyncio.get_running_loop()), asyncio.Lock()):
            if key not in self._kept:
                with scratch_folder() as folder:
                    (folder / PROOF_FILE).write_text(key[1], encoding="utf-8")
                    for step in steps:
                        outcome = await sandbox.run(Command(step, folder, BUILD_SECONDS))
                        if outcome.exit_code or outcome.exceeded:
                            raise RolltapError(f"{fault}: {complaint(outcome)}")
                    self._kept[key] = (folder / output).read_bytes()
                self._bytes += len(self._kept[key])
            self._kept.move_to_end(key)
            while self._bytes > KEPT_BYTES and len(self._kept) > 1:
                _, oldest = self._kept.popitem(last=False)
                self._bytes -= len(oldest)
            return self._kept[key]
