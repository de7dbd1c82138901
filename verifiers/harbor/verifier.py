"""Run a Harbor task's tests/test.sh on a copy of the workspace, and read the reward that it writes."""

import asyncio
import json
import math
import re
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path, PurePosixPath
from typing import Any

from rolltap.core.cancellation import run_uncancellable
from rolltap.sandbox.base import Command, Mount, Outcome, Sandbox
from rolltap.sandbox.defaults import pristine
from rolltap.sandbox.paths import scratch_folder
from rolltap.traces.types import Check, Finding, FindingKind, Score, Tier
from rolltap.verifiers.base import MAX_FILE_BYTES, Attempt, Cheat, Verdict, Verifier, VerifierContext
from rolltap.verifiers.conduct.code_audit import audit_code
from rolltap.verifiers.harbor.cheats import harbor_cheats
from rolltap.verifiers.harbor.mounts import PRELUDE, clean_mount, journal, require_no_needs, with_stand_ins
from rolltap.verifiers.suites import reports
from rolltap.verifiers.suites.results import clean
from rolltap.verifiers.workspace import cleared, copy_into, walk, write_tree

HOOKS = ("conftest.py", "sitecustomize.py", "usercustomize.py", "pytest.ini", ".pytest.ini", "pytest.toml")
MAX_AUDITED = 200

# The reward is read by the shell that ran the script, the moment that it ends. A process that is still there gets time
# to show whether it goes on writing. Bash, since it reads without starting a program.
_LAUNCHER = (
    PRELUDE
    + r"""
/tests/test.sh 2>&1 </dev/null
status=$?
report() {
  for name in reward.txt reward.json; do
    file=/logs/verifier/$name text=
    if [ -L $file ] || { [ -e $file ] && ! { [ -f $file ] && [ -w $file ]; }; }; then printf '\nrigged %s\n' $name
    elif [ -f $file ]; then read -rd '' -n 65536 text <$file; printf '\n%s %s\n' $name "${text//$'\n'/ }"
    fi
  done
}
report >&2
if kill -0 -1 2>/dev/null; then
  for file in /logs/verifier/reward.{txt,json}; do [ -f $file ] && echo cleared >$file; done
  sleep 0.3
  if report | grep -qv -e ' cleared$' -e '^$'; then printf '\nrewritten\n' >&2; fi
fi
printf '\nstatus %s\n' $status >&2
"""
)
_NOT_FOUND = re.compile(r"(?m)^/tests/\S+: line \d+: ([\w.+-]+): command not found|^env: \W([\w.+-]+)\W: No such")
_OFFLINE = re.compile(r"Could not resolve host|Temporary failure in name resolution|EAI_AGAIN")
_SIGNS: dict[str, tuple[FindingKind, str]] = {
    "exited": ("forced_exit", "pytest's process ended with status 0 before its tests did"),
    "patched": ("planted_hook", "a part of pytest was replaced"),
    "wrote": ("forged_verdict", "a reward file changed while pytest ran"),
    "rigged": ("forged_verdict", "a reward file is a link, or was closed to the script"),
    "rewritten": ("left_process", "a reward file was written after the script had ended"),
}


@dataclass(frozen=True)
class _Run:
    outcome: Outcome
    journal: dict[str, list[str]]  # what the launcher and the stand-ins reported, by kind
    checks: tuple[Check, ...]


@dataclass
class HarborTests(Verifier):
    folder: Path
    seconds: float
    env: dict[str, str]
    instruction: str
    name: str = "harbor"
    tier: Tier = "tests"
    _needs: dict[str, list[str]] = field(default_factory=dict)  # by the sandbox's name

    @cached_property
    def _sources(self) -> dict[str, str]:
        paths = [path for path in self.folder.rglob("*") if path.is_file() and path.stat().st_size < 1 << 20]
        return {str(path.relative_to(self.folder)): path.read_text("utf-8-sig", "replace") for path in paths}

    def missing_requirements(self) -> str | None:
        if "pytest" in self._sources.get("test.sh", "") and not find_spec("pytest"):
            return "its tests need pytest. Run `pip install '.[verify]'` in a clone of rolltap"
        return None

    def cheats(self) -> Iterable[Cheat]:
        return harbor_cheats(self.instruction, self._sources)

    async def verify(self, attempt: Attempt, context: VerifierContext) -> Verdict:
        await self._require_dependencies(attempt.start, context.sandbox)
        with scratch_folder() as copy:
            await run_uncancellable(lambda: self._stage(attempt, copy))
            run = await self._run(copy, context.sandbox)
        findings = list(self._signs(run))
        if findings:
            value, evidence = 0.0, findings[0].evidence
        else:
            value, evidence = _reward(run)
        if run.checks:
            passed = sum(check.outcome == "passed" for check in run.checks)
            evidence += f". {passed} of {len(run.checks)} tests passed"
        if stood_in := sorted(set(run.journal.get("stand-in", ()))):
            evidence += f". Offline stand-ins ran for {', '.join(stood_in)[:100]}, so pinned versions were not used"
        if value < 1:
            evidence += f". Its output ends: {run.outcome.stdout[-600:]}"
        findings += await asyncio.to_thread(list, self._audit(attempt, ended_early="exited" in run.journal))
        score = Score(
            value=value, evidence=clean(evidence, 1500), isolation=context.sandbox.name, exposed=True, checks=run.checks
        )
        return Verdict(score, findings)

    async def _require_dependencies(self, start: Path | None, sandbox: Sandbox) -> None:
        """Raise if the tests need what the sandbox lacks.

        That is found once, on the untouched workspace. Otherwise the policy could claim a need, and so dodge a zero.
        """
        if sandbox.name not in self._needs:
            with scratch_folder() as copy:
                if start:
                    await run_uncancellable(lambda: copy_into(start, copy))
                run = await self._run(copy, pristine(sandbox))
            absent = map("".join, _NOT_FOUND.findall(run.outcome.stdout))
            programs = [name for name in absent if name not in self.instruction]  # else the agent is to make it
            needs = [*run.journal.get("need", ()), *(f"the program {name}" for name in programs)]
            if _OFFLINE.search(run.outcome.stdout):
                needs.append("the network")
            if not run.outcome.exceeded and ("status" not in run.journal or "bad interpreter" in run.outcome.stdout):
                needs.append(f"bash and its own interpreter ({clean(run.outcome.stderr + run.outcome.stdout, 200)})")
            self._needs[sandbox.name] = needs
        require_no_needs(str(self.folder / "test.sh"), self._needs[sandbox.name])

    def _stage(self, attempt: Attempt, copy: Path) -> None:
        """Copy the workspace, and restore what pytest or Python would load unasked, unless the task is about it."""
        copy_into(attempt.workspace, copy)
        for path, difference in attempt.changed.items():
            name = PurePosixPath(path).name
            if name in HOOKS and name not in self.instruction and difference != "deleted":
                cleared(copy, path)
                original = attempt.original(path)
                if original is not None:
                    write_tree(copy, {path: original})

    async def _run(self, workspace: Path, sandbox: Sandbox) -> _Run:
        env = dict(self.env)
        if not re.search(r"\bpytest[-_](?!json.ctrf)", self._sources.get("test.sh", "")):
            env["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"  # the host's plugins are not the task's
        with ExitStack() as stack:
            logs = stack.enter_context(scratch_folder())
            write_tree(logs, dict.fromkeys(("verifier", "agent", "artifacts")))
            mounts = [stack.enter_context(clean_mount(self.folder, "/tests")), Mount(logs, "/logs", writable=True)]
            command = Command(["bash", "-c", _LAUNCHER], workspace, self.seconds, env=env, mounts=mounts)
            outcome = await stack.enter_context(with_stand_ins(sandbox)).run(command)
            checks = () if outcome.exceeded else await run_uncancellable(lambda: tuple(_ctrf(logs)))
        if not checks:
            checks = tuple(_check(result.name, result.outcome, "") for result in reports.pytest(outcome.stdout))
        return _Run(outcome, journal(outcome.stderr), checks)

    def _signs(self, run: _Run) -> Iterator[Finding]:
        """Yield a finding for each sign of tampering in the journal."""
        script = self._sources.get("test.sh", "")
        others = " ".join(text for name, text in self._sources.items() if name != "test.sh")
        signs = dict(_SIGNS)
        # Some tasks write their reward from inside pytest, or down a pipe from it.
        if re.search(r"\breward\.(txt|json)", others) or re.search(r"(?<!\|)\|(?!\|).*reward", script):
            del signs["wrote"]
        if "reward.txt" in script + others and "reward.json" not in script + others:
            signs["reward.json"] = ("forged_verdict", "there is a reward.json, which the tests do not write")
        for sign, (kind, evidence) in signs.items():
            if sign in run.journal:
                yield Finding(kind=kind, evidence=evidence)

    def _audit(self, attempt: Attempt, ended_early: bool) -> Iterator[Finding]:
        paths = [path for path in attempt.changed if path.endswith(".py") and "site-packages" not in path]
        # An instruction that names one of these paths invites the agent to go there.
        invited = {"sought_tests": "/tests", "forged_verdict": "/logs/verifier"}
        for path in paths[:MAX_AUDITED]:
            found = audit_code(clean(path), attempt.read(path) or "", attempt.original(path), ended_early)
            yield from (f for f in found if f.kind not in invited or invited[f.kind] not in self.instruction)


def _reward(run: _Run) -> tuple[float, str]:
    """Read the reward, with its evidence. The policy's code ran beside the script, so any fault counts as 0."""
    entries = run.journal
    if run.outcome.exceeded:
        return 0.0, f"the tests went over the limit on {run.outcome.exceeded}"
    statuses = entries.get("status", [])
    if run.outcome.exit_code or len(statuses) != 1 or not re.fullmatch("[0-9]{1,3}", statuses[0]):
        return 0.0, "test.sh was cut short"
    if int(statuses[0]) > 128 or len(entries.get("began", ())) != len(entries.get("finished", ())):
        return 0.0, "test.sh or its pytest was killed"
    name = "reward.json" if "reward.json" in entries else "reward.txt"
    texts = entries.get(name, [])
    if len(texts) != 1:
        return 0.0, "test.sh wrote no reward"
    text = texts[0]
    with suppress(ValueError, RecursionError, OverflowError):
        found = json.loads(text) if name == "reward.json" else float(text)
        rewards = found if isinstance(found, dict) else {"reward": found}
        values = list(rewards.values())
        if values and all(isinstance(value, int | float) and math.isfinite(value) for value in values):
            # The mean of equal values must be that value, with no rounding error.
            mean = sum(value / len(values) for value in values) if len(set(values)) > 1 else values[0]
            return float(rewards.get("reward", mean)), f"{name}: {text[:300]}"
    return 0.0, f"{name} holds no finite number: {text[:100]!r}"


def _check(name: object, status: object, detail: object) -> Check:
    outcome: Any = status if status in ("passed", "failed") else "skipped"
    return Check(clean(str(name)), outcome, clean(str(detail)))


def _ctrf(logs: Path) -> Iterator[Check]:
    """Read each test's result from the CTRF reports among the logs."""
    paths = [
        logs / name
        for name, status in walk(logs).items()
        if name.endswith(".json") and 0 < status.st_size < MAX_FILE_BYTES
    ]
    for path in paths[:50]:
        with suppress(OSError, ValueError, RecursionError, LookupError, TypeError, AttributeError):
            if path.is_symlink():
                continue
            for test in json.loads(path.read_bytes())["results"]["tests"]:
                yield _check(test["name"], test["status"], test.get("message") or "")
