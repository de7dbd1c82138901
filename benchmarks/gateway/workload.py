"""The text of the benchmark's episodes: Python's own library, so that it tokenises and compresses as real code does."""

import functools
import secrets
import sysconfig
from pathlib import Path

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
KEY = f"sk-{secrets.token_hex(32)}"  # LiteLLM does not start without one, so rolltap checks one too
TURNS = 21  # so calls hold 1, 3, … 41 messages, and 21 on average
SAMPLED = 128
TASK_CHARS = 600
TURN_CHARS = 2800


@functools.cache
def corpus() -> str:
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    return "".join(path.read_bytes().decode("ascii", "ignore") for path in files)


def excerpt(number: int, length: int) -> str:
    """Consecutive numbers give passages that do not overlap until the corpus has been used up."""
    start = number * TURN_CHARS % (len(corpus()) - length)
    return corpus()[start : start + length]


if __name__ == "__main__":
    from huggingface_hub import snapshot_download

    print(snapshot_download(MODEL, allow_patterns=["*.json", "*.jinja"], ignore_patterns=["*/*"]))
