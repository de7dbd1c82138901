"""Compare our reply parser with vLLM's, on every model output in vLLM's own parser tests for the families that we ship.

    make build/vllm
    pip install --no-deps --target build/parser_peers -r benchmarks/families/peers.txt
    python benchmarks/families/vllm_samples.py vllm-0.35.0.tar.gz

The tests are run from the source package, with vllm_recorder.py as a plugin. Calls, content and reasoning are compared
with what vLLM's parser returns for the whole text. A difference that none of the kinds in differences.py explains is
printed, and the exit status is then 1.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tarfile
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from differences import Case, kind_of
from parses import Call, Parse, Table, our_parse

from rolltap.gateway.tokens.formats.family import shipped
from rolltap.gateway.tokens.parser import Markup
from rolltap.traces.types import Tool

HERE = Path(__file__).resolve().parent
BUILD = HERE.parents[1] / "build"
FOLDERS = re.compile(r"[^/]+/tests/(__init__\.py|(parser|reasoning|tool_parsers)/.*\.py|tool_use/test_\w+\.py)")
REPLAY = "tests/parser/engine/test_replay.py::TestReplay"  # one set of scenarios, written in each family's format
OTHER_ENDS = ("<|eom_id|>", "<\uff5cend▁of▁sentence\uff5c>")  # which the gateway learns from a model's files

# For each family, the paths of its tests and the names of its parsers in the replay test.
TESTS = {
    "hermes": r"test_hermes|test_granite4|test_(parse|streaming|include_reasoning)\.py",
    "qwen_xml": r"test_qwen3|test_nemotron_v3|test_granite_t(hinking|oolcall)|^(Qwen3|NemotronV3|GraniteT\w+)Parser",
    "llama3": r"test_llama|test_pythonic",
    "gpt_oss": r"test_harmony",
    "glm": r"test_glm|test_poolside|^Glm",
    "deepseek_v3": r"test_deepseek(v3_|v31|r1)",
    "deepseek_dsml": r"test_deepseek_?v(32|4)|^DeepSeekV(32|4)",
    "kimi_k2": r"test_kimi_k2|^KimiK2",
    "kimi_k3": r"test_kimi_k3",
    "minimax_m2": r"test_minimax_m2(?!_append)|^MinimaxM2",
    "minimax_m3": r"test_minimax_m3",
    "mistral": r"parser/mistral/test_",
    "gemma4": r"test_gemma4_(?!responses)|^Gemma4",
    "lfm": r"test_lfm2",
    "olmo3": r"test_olmo3",
    "granite3": r"test_granite(\.py|_tool_parser|_reasoning)",
    "phi4": r"test_phi4",
    "muse": r"test_muse",
    "inkling": r"test_inkling",
}


@dataclass(frozen=True)
class Sample:
    test: str
    family: str
    text: str
    tools: tuple[Tool, ...]
    reads_calls: bool
    reads_reasoning: bool
    opens_reasoning: bool  # vLLM's parser takes the prompt to have opened it
    theirs: Parse


def family_of(name: str) -> str | None:
    return next((family for family, pattern in TESTS.items() if re.search(pattern, name)), None)


def record(source: Path, packages: list[Path], out: Path) -> None:
    """Run vLLM's tests. A few fail on the stand-in tokenizers, but the texts that they gave still count."""
    with tempfile.TemporaryDirectory() as folder, tarfile.open(source) as archive:
        archive.extractall(folder, (member for member in archive if FOLDERS.fullmatch(member.name)), filter="data")
        [root] = Path(folder).iterdir()
        paths = sorted(str(path.relative_to(root)) for path in root.rglob("test_*.py"))
        environment = os.environ | {
            "PYTHONPATH": os.pathsep.join(str(path.resolve()) for path in [*packages, HERE]),
            "PYTHONDONTWRITEBYTECODE": "1",
            "HF_HUB_OFFLINE": "1",
            "VLLM_TARGET_DEVICE": "cpu",
            "RECORDED_SAMPLES": str(out.resolve()),
        }
        command = [sys.executable, "-m", "pytest", "-q", "-p", "vllm_recorder", *filter(family_of, paths), REPLAY]
        run = subprocess.run(command, cwd=root, env=environment, capture_output=True, text=True, check=False)
    if run.returncode not in (0, 1) or not out.exists():
        sys.exit(f"vLLM's tests did not run:\n{run.stdout[-3000:]}{run.stderr[-3000:]}")
    print("vLLM's tests:", run.stdout.splitlines()[-1])


def distinct_samples(records: list[dict[str, Any]]) -> list[Sample]:
    samples: dict[tuple[object, ...], Sample] = {}
    for own in records:
        family = family_of(own["parser"] if own["test"].startswith(REPLAY) else own["test"].partition("::")[0])
        if not family:
            continue
        read = own["theirs"]
        theirs = Parse(read["reasoning"], read["content"], tuple(Call.of(*call) for call in read["calls"]))
        functions = [tool["function"] for tool in own["tools"]]
        tools = tuple(Tool(function["name"], None, json.dumps(function["parameters"])) for function in functions)
        # The gateway looks for calls only in a request with tools, and many tests give none.
        tools = tools or tuple(Tool(call.name, None, "{}") for call in theirs.calls)
        settings = (own["reads_calls"], own["reads_reasoning"], own["opens_reasoning"])
        sample = Sample(own["test"], family, own["text"], tools, *settings, theirs)
        samples.setdefault((family, sample.text, tools, settings), sample)
    return sorted(samples.values(), key=lambda sample: sample.family)


def case_of(sample: Sample) -> Case:
    """Parse as much as vLLM's parser does. Many tests are of a parser for calls alone, or for reasoning alone."""
    family = shipped(sample.family)
    markup = Markup(family, reasons=sample.reads_reasoning or bool(family.start), with_calls=sample.reads_calls)
    text = sample.text.removeprefix(family.start)  # with which the prompt ends
    if text.startswith("to="):  # Muse's tests often leave out the space that follows the prompt
        text = f" {text}"
    for end in (*family.ends, *OTHER_ENDS):  # the gateway gives its parser no end token
        text = text.partition(end)[0]
    # vLLM takes the opening tag either from the prompt or from the reply. The gateway knows which of them has it.
    is_open = sample.opens_reasoning and not text.lstrip().startswith(family.reasoning.open.strip())
    ours = our_parse(markup, sample.tools, "reasoning" if is_open else "answer", text)
    return Case(
        family,
        sample.text,
        sample.tools,
        ours,
        sample.theirs,
        reads_calls=sample.reads_calls,
        reads_reasoning=sample.reads_reasoning,
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("source", type=Path, help="vLLM's source package, a .tar.gz")
    parser.add_argument("--packages", type=Path, nargs="+", default=[BUILD / "vllm", BUILD / "parser_peers"])
    parser.add_argument("--keep", type=Path, help="a file for the recorded samples. If it exists, no test is run")
    parser.add_argument("--show", help="print the samples of each kind that has this text in its name")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        out = args.keep or Path(folder) / "samples.json"
        if not out.exists():
            record(args.source, args.packages, out)
        samples = distinct_samples(json.loads(out.read_text()))
    table = Table(args.show)
    for sample in samples:
        case = case_of(sample)
        table.add(sample.family, kind_of(case), sample.test, sample.text, case.ours, case.theirs)
    return table.finish()


if __name__ == "__main__":
    sys.exit(main())
