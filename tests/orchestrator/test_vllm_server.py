"""A vLLM that does not start. The logs have the form that 0.35.0 gives them."""

import pytest

from rolltap.gateway.engines.base import EngineError
from rolltap.gateway.settings import ModelSettings
from rolltap.orchestrator.vllm_server import Adapters, VllmSettings, vllm_server


def traceback(*message, prefix=""):
    lines = ["Traceback (most recent call last):", '  File "x.py", line 1, in main', "    start()", *message]
    return "".join(f"{prefix}{line}\n" for line in lines)


WORKER = "(Worker pid=9) ERROR 12-31 03:50:41 [multiproc_executor.py:1235] "
CORE = "(EngineCore pid=8) ERROR 12-31 03:50:45 [core.py:1808] "
HARMLESS = traceback("ModuleNotFoundError: No module named 'torchcodec'")
POINTER = "RuntimeError: Engine core initialization failed. See root cause above."
ENDING = traceback(POINTER) + "resource_tracker: There appear to be 1 leaked semaphore objects\n"
NO_COMPILER = "RuntimeError: Failed to find C compiler."
INTERLEAVED = traceback(NO_COMPILER, prefix=CORE).replace("\n", "\n(APIServer pid=7) INFO 12-31 03:50:45 [a.py:1] hi\n")
EXIT = "exit 1"


@pytest.mark.parametrize(
    ("output", "ending", "cause"),
    [
        (HARMLESS + traceback(NO_COMPILER, prefix=CORE) + ENDING, EXIT, NO_COMPILER),
        (INTERLEAVED + ENDING, EXIT, NO_COMPILER),
        (
            traceback("torch.OutOfMemoryError: CUDA out of memory.", prefix=WORKER)
            + traceback("Exception: See stack trace for root cause.", prefix=CORE)
            + ENDING,
            EXIT,
            "CUDA out of memory.",
        ),
        (
            traceback("ValidationError: 1 validation error", "  Value error, too long", "    For further information"),
            EXIT,
            "1 validation error Value error, too long",
        ),
        (HARMLESS + "usage: vllm serve\nvllm serve: error: argument --port: invalid\n", "exit 2", "--port: invalid"),
        (HARMLESS + ENDING, EXIT, POINTER),
        (HARMLESS, "kill -9 $$", "SIGKILL as it started, perhaps for want of memory"),
        ("libcuda.so.1: cannot open shared object file\n", EXIT, "cannot open shared object file"),
        ("", "exit 3", "it exited with status 3"),
    ],
    ids=["core", "interleaved", "worker", "config", "flag", "core killed", "killed", "no traceback", "silent"],
)
async def test_a_failed_start_gives_its_own_cause(tmp_path, output, ending, cause):
    (tmp_path / "output").write_text(output)
    program = tmp_path / "vllm"
    program.write_text(f"#!/bin/sh\ncat {tmp_path}/output\n{ending}\n")
    program.chmod(0o755)
    log = tmp_path / "vllm.log"
    log.write_text(traceback("OSError: of an earlier start", prefix=CORE))

    with pytest.raises(EngineError) as raised:
        async with vllm_server(VllmSettings(program=program), ModelSettings(name="m"), Adapters(8, 0, 0), log, print):
            pytest.fail("it started")
    assert str(raised.value).endswith(f"{cause} (see {log})")
