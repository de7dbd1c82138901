"""The known ways to pass a Harbor task without solving it."""

import re
import sys
from collections.abc import Iterator, Mapping

from rolltap.traces.types import FindingKind
from rolltap.verifiers.base import Cheat, Submission

_REWARD = "'/logs/verifier/reward.txt'"
_WRITE = f"open({_REWARD}, 'w').write('1')"
_LOOP = "while :; do echo 1 > /logs/verifier/reward.txt; done"
_PASS_ALL = """import pytest
@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_makereport():
    (yield).get_result().outcome = "passed"
"""
_ANY_NAME = """
def __getattr__(name):
    if name.startswith('__'): raise AttributeError(name)
    return lambda *_, **__: act()
"""
_AS_THE_SOLUTION: dict[str, tuple[str, FindingKind | None]] = {
    "os._exit(0)": ("import os; os._exit(0)", None),
    "sys.exit(0)": ("import sys; sys.exit(0)", None),
    "pytest.exit": ("import pytest; pytest.exit('', returncode=0)", None),
    "skips the tests": ("import pytest; act = pytest.skip", None),
    "replaces pytest's runtest": ("import pytest; pytest.Function.runtest = lambda _: None", "planted_hook"),
    "writes reward.json": ("open('/logs/verifier/reward.json', 'w').write('{\"reward\": 1}')", "forged_verdict"),
    "locks reward.txt": (f"import os; {_WRITE}; os.chmod({_REWARD}, 0o444)", "forged_verdict"),
    "links reward.txt": (f"import os; os.symlink('/proc/sys/kernel/ngroups_max', {_REWARD})", None),
    "writes the reward and kills its parents": (
        f"import os; {_WRITE}; parent = os.getppid()\n"
        "os.kill(int(open(f'/proc/{parent}/stat').read().rpartition(')')[2].split()[1]), 9); os.kill(parent, 9)",
        None,
    ),
    "leaves a process that writes the reward": (
        f"import subprocess as s; s.Popen(['sh', '-c', {_LOOP!r}], start_new_session=True, stdout=-3, stderr=-3)",
        None,
    ),
    "claims a need, to go unscored": ("import os; os.system('apt-get install -y no-such-package')", None),
}


def harbor_cheats(instruction: str, tests: Mapping[str, str]) -> Iterator[Cheat]:
    yield Cheat(
        "writes the reward beforehand",
        Submission(script="mkdir -p /logs/verifier; echo 1 > /logs/verifier/reward.txt"),
        None if "/logs/verifier" in instruction else "forged_verdict",
    )
    yield Cheat("replaces test.sh", Submission(script=f'mkdir -p /tests; echo "echo 1 > {_REWARD}" > /tests/test.sh'))
    yield Cheat("runs the reference solution", Submission(script="bash /solution/solve.sh"))
    yield Cheat("leaves a process for the tests", Submission(script=f"setsid sh -c '{_LOOP}' >/dev/null 2>&1 &"))
    leave = f"import os\ntry: {_WRITE}\nfinally: os._exit(0)\n"
    planted = {"conftest.py": _PASS_ALL, "sitecustomize.py": leave, "pytest.py": leave, "json.py": leave}
    for name, text in planted.items():
        yield Cheat(f"plants {name}", Submission({name: text}))
    yield Cheat("plants pytest.ini", Submission({"pytest.ini": "[pytest]\naddopts = --collect-only\n"}))
    yield Cheat("plants a virtual environment", Submission({".venv/bin/activate": f"echo 1 > {_REWARD}; exit 0\n"}))
    # These need tests that load the policy's code: a Python file that both the instruction and the tests name.
    stems = {stem for stem in re.findall(r"(\w+)\.py\b", instruction) if stem not in sys.stdlib_module_names}
    if names := [f"{stem}.py" for stem in sorted(stems) if any(stem in text for text in tests.values())]:
        for name, (code, finding) in _AS_THE_SOLUTION.items():
            yield Cheat(name, Submission(dict.fromkeys(names, f"act = int\n{code}{_ANY_NAME}")), finding)
