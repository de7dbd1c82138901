"""Peak memory of each export, for an agent that keeps only its last 20 turns: each call stores its whole prompt.

    python benchmarks/inspection/export_memory.py [SIZE...]

A size is EPISODESxTURNS. The default is 20x100, ten times as many episodes, and episodes ten times as long. The folders
stay in build/. To measure another version on them, put that first on PYTHONPATH.
"""

import asyncio
import os
import random
import subprocess
import sys
import tempfile
from collections import deque
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from itertools import chain, repeat
from pathlib import Path

from tokenizers import Tokenizer

from figures import row, table
from million import MODEL, Passage, passages
from rolltap.gateway.tokens.model_files import read_model_files
from rolltap.traces.store.writer import TraceWriter
from rolltap.traces.types import Call, Episode, Message, Row, Score

SIZES = ("20x100", "200x100", "2x1000")
EXPORTS = ("samples.parquet", "atif.jsonl", "sft.jsonl", "dpo.jsonl", "otel.jsonl", "csv.csv")
KEPT_TURNS = 20
TURN_TOKENS = 1650  # so that a full prompt has 33,000


def tool_result(pool: list[Passage], rng: random.Random, length: int) -> tuple[Message, tuple[int, ...]]:
    text, ids = "", ()
    while len(ids) < length:
        passage = rng.choice(pool)
        text += passage.asked
        ids += passage.prompt_ids
    return Message("user", text[: len(text) * length // len(ids)]), ids[:length]


def episode_rows(number: int, turns: int, pool: list[Passage]) -> Iterator[Row]:
    """Make an episode's rows as a gateway records them. Once turns are dropped, a prompt shares only the task."""
    rng, key, task = random.Random(number), f"episode-{number}", pool[0]
    yield Episode(episode_id=key, task_id="task", group_id=f"group-{number // 2}", status="done")
    kept: deque[tuple[tuple[Message, ...], tuple[int, ...]]] = deque(maxlen=KEPT_TURNS)
    parent = None
    for turn in range(turns):
        if parent is None:
            new_chain, shared_tokens, shared_messages = "first", 0, 0
            messages, prompt_ids = (Message("user", task.asked),), task.prompt_ids
        else:
            result, prompt_ids = tool_result(pool, rng, TURN_TOKENS - len(parent.sampled_ids))
            kept.append(((parent.reply, result), parent.sampled_ids + prompt_ids))
            new_chain, shared_tokens, shared_messages, messages = None, parent.length, 2 * turn, (result,)
        if turn > KEPT_TURNS:
            new_chain, shared_tokens, shared_messages = "history_changed", len(task.prompt_ids), 1
            messages = tuple(chain.from_iterable(said for said, _ in kept))
            prompt_ids = tuple(chain.from_iterable(ids for _, ids in kept))
        reply = rng.choice(pool)
        parent = Call(
            call_id=f"{key}.{turn}",
            episode_id=key,
            parent_id=parent and parent.call_id,
            new_chain=new_chain,
            shared_tokens=shared_tokens,
            prompt_ids=prompt_ids,
            sampled_ids=reply.sampled_ids,
            logprobs=reply.logprobs,
            prompt_tokens=shared_tokens + len(prompt_ids),
            completion_tokens=len(reply.sampled_ids),
            shared_messages=shared_messages,
            messages=messages,
            tools=None if parent else (),
            reply=Message("assistant", reply.said),
            finish_reason="stop",
        )
        yield parent
    yield Score(episode_id=key, value=float(number % 2))


def write(folder: Path, episodes: int, turns: int) -> None:
    pool = passages(Tokenizer.from_str(read_model_files(MODEL).tokenizer), random.Random(0))

    async def record() -> None:
        writer = TraceWriter(folder)
        for number in range(episodes):
            for new in episode_rows(number, turns, pool):
                await writer.append([new])
        await writer.close()

    asyncio.run(record())


def folder_of(size: str) -> Path:
    folder = Path("build", f"truncating-{size}").absolute()
    if not folder.exists():
        folder.parent.mkdir(exist_ok=True)
        partial = Path(tempfile.mkdtemp(dir=folder.parent))
        with ProcessPoolExecutor(1) as apart:  # an export's peak would start from this process's own
            apart.submit(write, partial, *map(int, size.split("x"))).result()
        partial.rename(folder)
    return folder


def peak_megabytes(folder: Path, name: str) -> int:
    with tempfile.TemporaryDirectory() as scratch:
        out = Path(scratch, name)
        out.symlink_to(os.devnull)
        command = [sys.executable, "-m", "rolltap", "traces", "export", folder, "--format", out.stem, "--out", out]
        process = subprocess.Popen(command, cwd=scratch, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"{command} failed")
    return round(usage.ru_maxrss * 1024 / 1e6)


if __name__ == "__main__":
    table("episodes x turns", "on disk", *(f"`{Path(name).stem}`" for name in EXPORTS))
    for size in sys.argv[1:] or SIZES:
        folder = folder_of(size)
        on_disk = sum(path.stat().st_size for path in folder.glob("*/*.parquet"))
        with ThreadPoolExecutor(3) as pool:
            peaks = list(pool.map(peak_megabytes, repeat(folder), EXPORTS))
        row(size, f"{on_disk / 1e6:,.0f} MB", *(f"{peak:,} MB" for peak in peaks))
