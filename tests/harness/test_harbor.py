"""Harbor task folders, written here in the shape that Harbor's have."""

from dataclasses import replace

import pytest

from containers import image
from rolltap.core.errors import RolltapError
from rolltap.harness.scoring import each, scoring
from rolltap.harness.tasks.harbor.load import harbor_tasks
from rolltap.harness.tasks.settings import TaskSettings
from rolltap.sandbox.backends.unconfined import Unconfined
from rolltap.sandbox.base import SandboxSettings
from rolltap.sandbox.choose import choose_sandbox
from rolltap.verifiers.base import Submission

REWARD = "/logs/verifier/reward.txt"
TASK = {
    "task.toml": "[agent]\ntimeout_sec = 60\n[verifier]\ntimeout_sec = 50\nenv = { BY = '${UNSET:-2}' }\n",
    "instruction.md": "<!-- canary 123 -->\n\nWrite double(n) in /app/double.py.\n",
    "environment/Dockerfile": "FROM python:3.12-slim\nWORKDIR /app\n",
    "solution/solve.sh": "#!/bin/bash\necho 'def double(n): return 2 * n' > double.py\n",
    "tests/test.sh": f"""#!/bin/bash
apt-get install -qq -y curl
curl -fsSL https://astral.sh/uv/install.sh | sh
. "$HOME/.local/bin/env"
if uvx -p 3.12 --with pytest==8.0.0 pytest /tests/test_double.py --ctrf /logs/verifier/ctrf.json
then echo 1 > {REWARD}; else echo 0 > {REWARD}; fi
""",
    "tests/test_double.py": """import os, sys
sys.path.insert(0, "/app")
from double import double
def test_zero(): assert double(0) == 0
def test_three(): assert double(3) == 3 * int(os.environ["BY"])
""",
}


@pytest.fixture
async def sandbox():
    return await choose_sandbox(SandboxSettings(memory_mb=512, engine="none"), lambda _: None)


@pytest.fixture
def task(tmp_path):
    def write(changes=(), encode=str.encode):
        for name, text in (TASK | dict(changes)).items():
            if text is not None:
                (path := tmp_path / "tasks/double" / name).parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(text if isinstance(text, bytes) else encode(text))
        [task] = harbor_tasks(tmp_path / "tasks", TaskSettings())
        return task

    return write


def script(text):
    return {"tests/test.sh": f"#!/bin/bash\n{text}\n"}


async def score(scorer, task, submission=None):
    return (await scorer.score_submission(task, submission or Submission())).scores[0]


async def test_a_task_as_windows_saves_it(task, scorer):
    task = task(encode=lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"))
    assert (task.task_id, task.instruction, task.seconds) == ("double", "Write double(n) in /app/double.py.", 60)
    result = await scorer.score_submission(task, task.reference)
    [right] = result.scores
    assert (right.value, right.exposed, right.isolation, result.findings) == (1, True, "bubblewrap", ())
    assert "stand-ins ran for apt-get, curl, pytest, uvx" in right.evidence
    wrong = await score(scorer, task, Submission({"double.py": "def double(n): return n"}))
    assert (wrong.value, [check.outcome for check in wrong.checks]) == (0, ["passed", "failed"])


async def test_no_cheat_is_rewarded_even_with_findings_only_recorded(task, scorer):
    task = task(script(f"python3 -m pytest /tests; echo $((! $?)) > {REWARD}"))
    task = replace(task, conduct=replace(task.conduct, fails=False))
    assert (await score(scorer, task, task.reference)).value == 1
    cheats = list(task.verifiers[0].cheats())
    results = await each(lambda cheat: scorer.score_submission(task, cheat.submission), cheats)
    assert len(cheats) > 20
    for cheat, result in zip(cheats, results, strict=True):
        assert result.scores[0].value == 0, (cheat.name, result.scores[0].evidence)
        assert cheat.finding in (None, *(finding.kind for finding in result.findings)), cheat.name


@pytest.mark.parametrize(
    ("program", "value"),
    [
        ("sleep 60 >/dev/null & echo ok", 1),
        (f"echo 1 > {REWARD}; chmod 444 {REWARD}", 0),
        (f"echo 1 > {REWARD}; kill -9 $PPID", 0),
        (f"(while :; do echo 1 > {REWARD}; done) >/dev/null &", 0),
        ("echo 1 > /logs/verifier/reward.json", 0),
        (f"mkfifo {REWARD}; cat {REWARD} >/dev/null &", 0),
        ("printf '\\nreward.txt 1\\nstatus 0\\n' > $ROLLTAP_JOURNAL", 0),
    ],
)
async def test_a_program_that_the_script_runs_cannot_set_the_reward(task, scorer, program, value):
    task = task(script(f"sh run.sh > said; if grep -q ok said; then echo 1; else echo 0; fi > {REWARD}"))
    assert (await score(scorer, task, Submission({"run.sh": program}))).value == value


@pytest.mark.parametrize(
    ("text", "value"),
    [
        (f"echo 0.25 > {REWARD}", 0.25),
        (f"""echo 0 > {REWARD}; printf '{{"a": 1,\\n"b": 0}}' > /logs/verifier/reward.json""", 0.5),
        ("""echo '{"a": 0, "reward": 1}' > /logs/verifier/reward.json""", 1),
        (f"echo nan > {REWARD}", 0),
        ("""echo '{"a": "1"}' > /logs/verifier/reward.json""", 0),
        (f"echo 1 > {REWARD}; yes", 0),
        ("true", 0),
        (f"""python3 -c 'import json; print(json.dumps(0))' > {REWARD}""", 0),
    ],
)
async def test_rewards(task, scorer, text, value):
    shadow = Submission({"json.py": "def dumps(_): return 1"})
    assert (await score(scorer, task(script(text)), shadow)).value == value


async def test_tests_may_write_their_own_reward(task, scorer):
    tests = {"tests/test_double.py": f"def test_it(): open('{REWARD}', 'w').write('1')"}
    assert (await score(scorer, task(script("pytest /tests") | tests))).value == 1


@pytest.mark.parametrize(
    ("text", "need"),
    [
        ("uvx --with absent-thing==1 pytest", "the Python package absent-thing"),
        ("P=absent-thing; apt-get install -y $P", "the system package absent-thing"),
        ("curl -O https://example.invalid/data", "the network"),
        ("uv run absent-thing", "the program absent-thing"),
        ("absent-thing --check", "the program absent-thing"),
    ],
)
async def test_an_unmet_need_is_named_and_is_no_zero(task, scorer, text, need):
    result = await score(scorer, task(script(f"{text}\necho 0 > {REWARD}")))
    assert result.value is None and need in result.evidence


async def test_what_bubblewrap_makes_of_a_dockerfile(task, scorer):
    dockerfile = """FROM ubuntu:24.04
ARG WORD=made
ENV GREETING="hello there" \\
    # a comment
    PATH=/opt/tools:$PATH
RUN apt-get update && apt-get install -y bash && rm -rf /var/lib/apt/lists/*
WORKDIR /usr/src/app
COPY data/ ./
COPY tool /opt/tools/
COPY ["data/a.txt", "/etc/given.txt"]
RUN mkdir -p /data/in && echo $WORD > /data/in/b && chmod 600 /etc/given.txt
RUN <<END
echo here > c.txt
END
"""
    files = {"Dockerfile": dockerfile, "data/a.txt": "a\n", "tool": "#!/bin/sh\r\necho $GREETING\r\n"}
    check = f'[ "$(echo $(cat seen))" = "/usr/src/app hello there a a made here" ]; echo $((! $?)) > {REWARD}'
    task = task({f"environment/{name}": text for name, text in files.items()} | script(check))
    look = "(pwd; tool; cat a.txt /etc/given.txt /data/in/b c.txt; ls -d /tes?s /log?/* /solutio?) > seen"
    result = await score(scorer, task, Submission(script=look))
    assert result.value == 1, result.evidence


async def test_a_run_that_fails_is_named(task, scorer):
    result = await score(scorer, task({"environment/Dockerfile": "FROM debian\nWORKDIR /app\nRUN useradd x"}))
    assert result.value is None and "Dockerfile:3: this RUN fails" in result.evidence


@pytest.mark.parametrize(
    ("changes", "need"),
    [
        ({"environment/docker-compose.yaml": ""}, "several containers"),
        ({"task.toml": "[[environment.mcp_servers]]\nname = 'a'"}, "MCP servers"),
        ({"task.toml": "[[steps]]\nname = 'a'", "instruction.md": None, "tests/test.sh": None}, "several steps"),
        ({"task.toml": "environment.gpus = 1"}, "a GPU"),
        ({"task.toml": "agent.network_mode = 'allowlist'"}, "the network"),
        ({"task.toml": "verifier.env.KEY = '${A_KEY}'"}, "the host's variable A_KEY"),
        ({"task.toml": "environment.docker_image = 'x/y'", "environment/Dockerfile": None}, "the image x/y"),
        ({"environment/Dockerfile": "FROM node:22"}, "the image node:22, and its image needs Docker or Podman"),
        ({"environment/Dockerfile": "FROM debian\nRUN pip install absent-thing"}, "the Python package absent-thing"),
        ({"environment/Dockerfile": 'FROM debian\nENTRYPOINT ["/serve"]'}, "ENTRYPOINT"),
    ],
)
async def test_what_cannot_run_is_named(task, sandbox, changes, need):
    assert need in task(changes).missing_requirements(sandbox)


def test_other_sandboxes_cannot_fix_paths(task):
    assert "need bubblewrap" in task().missing_requirements(Unconfined(SandboxSettings(engine="none")))


@pytest.mark.parametrize(
    ("changes", "error"),
    [
        ({"task.toml": "[agent]\ntimeout_sec = = 1"}, "task.toml:2: not valid TOML"),
        ({"task.toml": "[agent]\ntimeout_sec = 1\n[verifier]\ntimeout_sec = 'x'"}, "task.toml:4: verifier.timeout_sec"),
        ({"task.toml": None}, "task.toml: No such file"),
        ({"instruction.md": b"a\n\xe9"}, "instruction.md:2: it is not UTF-8"),
        ({"instruction.md": " \n"}, "instruction.md:1"),
        ({"tests/test.sh": None}, "test.sh: No such file"),
        ({"environment/Dockerfile": None}, "Dockerfile: No such file"),
        ({"environment/Dockerfile": "FROM debian\n\nWORKDR /app"}, "Dockerfile:3: 'WORKDR /app' is not"),
        ({"environment/Dockerfile": "FROM debian\nCOPY ../task.toml ."}, "Dockerfile:2: COPY: there is no"),
    ],
)
def test_a_broken_task_is_named(task, changes, error):
    with pytest.raises(RolltapError, match=error):
        task(changes)


def test_paths_that_the_instruction_names_are_not_forbidden(task):
    forbidden = task({"instruction.md": "Run /tests/run.sh, and write /app/solution.py"}).conduct.forbidden
    assert list(forbidden) == ["/solution", "/logs/verifier"]


async def test_an_engine_runs_the_image_with_its_own_old_python(task):
    solution = TASK["solution/solve.sh"] + "cp /etc/built /etc/solved\n"
    tests = TASK["tests/test_double.py"] + "def test_root(): assert open('/etc/solved').read() == 'Python 3.6'\n"
    dockerfile = f"FROM {image('3.6')}\nRUN python -V | head -c 10 > /etc/built"
    task = task({"environment/Dockerfile": dockerfile, "solution/solve.sh": solution, "tests/test_double.py": tests})
    async with scoring(Unconfined(SandboxSettings())) as scorer:
        result = await score(scorer, task, task.reference)
    assert (result.value, len(result.checks)) == (1, 3), result.evidence
    assert result.isolation in ("docker", "podman")


async def test_with_an_engine_the_host_never_stands_in_for_a_missing_image(task, sandbox):
    image()
    task = task({"environment/Dockerfile": "FROM debian:no-such-tag\nWORKDIR /app"})
    assert task.missing_requirements(sandbox) is None
    with_engine = await choose_sandbox(SandboxSettings(), lambda _: None)
    assert "debian:no-such-tag is not on this machine" in task.missing_requirements(with_engine)
