import functools
import gc
import os
import signal
from contextlib import closing
from pathlib import Path

import pytest
from hypothesis import settings

from processes import ROLLTAP, forked_gateways, run
from rolltap.core.garbage import collect_less_often
from rolltap.gateway.tokens.codec import Codec
from rolltap.harness.scoring import scoring
from rolltap.memory.api import over
from rolltap.memory.settings import MemorySettings
from rolltap.memory.store.file import MemoryFile
from rolltap.sandbox.base import SandboxSettings
from rolltap.sandbox.choose import choose_sandbox
from scripted import files_with_template, running

collect_less_often()
os.environ.setdefault("GOMP_SPINCOUNT", "10000")  # as the command line does: idle threads would starve others
if "PYTEST_XDIST_WORKER" in os.environ:  # each takes its share of the cores, and so do the programs that it starts
    workers = int(os.environ["PYTEST_XDIST_WORKER_COUNT"])
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, (os.cpu_count() or 1) // workers)))
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it, and so would its children
settings.register_profile("quick", derandomize=True, deadline=None, max_examples=150, database=None)
settings.load_profile("quick")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """One worker takes all the tests that run a model, so that only one model is in memory at a time."""
    for item in items:
        if item.get_closest_marker("model") or item.get_closest_marker("outside"):
            item.add_marker(pytest.mark.xdist_group("model"))
        elif "planted" in getattr(item, "fixturenames", ()):  # so that they are planted once
            item.add_marker(pytest.mark.xdist_group("planted"))
        elif "memory_file" in getattr(item, "fixturenames", ()):  # so that memory's models are loaded once
            item.add_marker(pytest.mark.xdist_group("memory"))


def pytest_collection_finish():
    """What the test files import stays to the end, and each full collection would take a second to look through it."""
    gc.freeze()


@pytest.fixture(scope="session")
def codec_for():
    return functools.cache(lambda template: Codec(files_with_template(template)))


@pytest.fixture
def template():
    return "smollm2"


@pytest.fixture
async def rig(codec_for, template, tmp_path):
    async with running(codec_for(template), tmp_path / "traces") as rig:
        yield rig


@pytest.fixture
def memory_file(tmp_path):
    with closing(MemoryFile(MemorySettings(file=tmp_path / "memory.db"))) as memory_file:
        yield memory_file


@pytest.fixture
def memory(memory_file):
    return over(memory_file)


@pytest.fixture
async def sandbox():
    return await choose_sandbox(SandboxSettings(memory_mb=512), lambda _: None)


@pytest.fixture
async def scorer(sandbox):
    async with scoring(sandbox) as scorer:
        yield scorer


@pytest.fixture
def cli(tmp_path):
    return functools.partial(run, *ROLLTAP, cwd=tmp_path)


@pytest.fixture(scope="module")
def quick_gateways():
    """For a file that trains a tiny model through the Python API."""
    with forked_gateways():
        yield


@pytest.fixture(scope="session")
def smoke_run(tmp_path_factory):
    """A short training of a real model: its folder, and what it printed. Tests leave it as it is."""
    home = tmp_path_factory.mktemp("smoke")
    said = run(*ROLLTAP, "train", "smoke", cwd=home).stdout
    return home / "runs" / "smoke", said


@pytest.fixture(scope="session")
def public_data():
    """A folder with HumanEval.jsonl.gz and mbpp.jsonl, which are not part of the project."""
    folder = Path(os.environ.get("ROLLTAP_TEST_DATA") or Path(__file__).parents[2] / "shared" / "data")
    if not (folder / "HumanEval.jsonl.gz").exists():
        pytest.skip("set ROLLTAP_TEST_DATA to a folder with HumanEval.jsonl.gz and mbpp.jsonl")
    return folder


@pytest.fixture(scope="session")
def tiny_model():
    """Builds a randomly initialised model of any architecture."""
    import torch
    import transformers

    def build(model_type="llama", **options):
        torch.manual_seed(0)
        sizes = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "head_dim": 8}
        sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.3}
        sizes |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
        sizes |= {"sliding_window": None} if model_type == "mistral" else {}
        config = transformers.AutoConfig.for_model(model_type, **sizes | options)
        return transformers.AutoModelForCausalLM.from_config(config).eval()

    return build
