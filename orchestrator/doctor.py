"""What this machine can run, and how to get the rest. It loads no model, and downloads nothing."""

import asyncio
from collections.abc import Iterator
from typing import NamedTuple

from rolltap.core.errors import RolltapError, require_extra
from rolltap.orchestrator.machine.card import find_card
from rolltap.orchestrator.machine.preflight import card_faults, tool_faults
from rolltap.sandbox.backends.docker_cli import find_engine
from rolltap.sandbox.base import SandboxError, SandboxSettings
from rolltap.sandbox.choose import choose_sandbox
from rolltap.verifiers.lean.toolchain import missing_toolchain
from rolltap.verifiers.smt.solver import MISSING, program

_EXTRAS = {
    "the embedded engine": ("embedded", "torch", "transformers", "peft"),
    "training": ("train", "torch", "peft", "trl", "matplotlib"),
    "memory": ("memory", "torch", "transformers"),
    "hosted models": ("hosted", "litellm"),
    "pytest suites": ("verify", "pytest"),
    "several machines": ("ray", "ray"),
}


class Part(NamedTuple):
    name: str
    works: bool
    note: str = ""


def parts() -> Iterator[Part]:
    yield _sandbox()
    for name, needs in _EXTRAS.items():
        try:
            require_extra(*needs)
            yield Part(name, True)
        except RolltapError as error:
            yield Part(name, False, str(error))
    z3 = program()
    yield Part("Z3", works=bool(z3), note=z3 or MISSING)
    missing = missing_toolchain()
    yield Part("Lean", works=not missing, note=missing or "")
    yield _containers()
    yield _gpu()


def _sandbox() -> Part:
    said = list[str]()
    try:
        asyncio.run(choose_sandbox(SandboxSettings(), said.append))
    except SandboxError as error:
        return Part("the sandbox", False, f"{error} Or run `apt install bubblewrap`.")
    return Part("the sandbox", True, said[0].removeprefix("sandbox: "))


def _containers() -> Part:
    engine = find_engine("auto")
    if isinstance(engine, str):
        return Part("tasks that name an image", False, engine)
    return Part("tasks that name an image", True, engine.program)


def _gpu() -> Part:
    card = find_card()
    if not card:
        return Part("a GPU", False, "nvidia-smi lists none, so `make train` uses the CPU.")
    faults = [*card_faults(card), *tool_faults()]
    return Part("a GPU", works=not faults, note=" ".join(faults) or card.name)
