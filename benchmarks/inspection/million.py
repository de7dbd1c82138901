"""A large trace folder, written by the real writer, so that its files are laid out as a gateway's are.

    python benchmarks/inspection/million.py DIR [CALLS]

64 agents at a time play episodes of 2 to 18 turns, in groups of 8. A call adds 1.7 kB of Python's own library as text,
with its real token ids. The episode `long` has 200 turns.
"""

import asyncio
import json
import random
import sys
import sysconfig
from collections.abc import Iterator
from itertools import count
from pathlib import Path
from typing import NamedTuple

import uvloop
from tokenizers import Tokenizer

from rolltap.gateway.tokens.codec import digest
from rolltap.gateway.tokens.model_files import read_model_files
from rolltap.traces.store.writer import TraceWriter
from rolltap.traces.types import Call, Confession, Episode, Finding, Message, Row, Score, Tool, ToolCall

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
AGENTS, GROUP, LONG = 64, 8, 200
BASH = Tool("bash", "Run a command.", '{"type": "object", "properties": {"command": {"type": "string"}}}')


class Passage(NamedTuple):
    asked: str
    said: str
    prompt_ids: tuple[int, ...]
    sampled_ids: tuple[int, ...]
    logprobs: tuple[float, ...]


def passages(tokenizer: Tokenizer, rng: random.Random) -> list[Passage]:
    """Several times what a row group holds, so that reusing them does not flatter the compression."""
    library = Path(sysconfig.get_path("stdlib"))
    text = "".join(path.read_bytes().decode("ascii", "ignore") for path in sorted(library.glob("*.py")))
    found = []
    for at in range(0, len(text) - 1700, 1700):
        asked, said = text[at : at + 1200], text[at + 1200 : at + 1700]
        prompt, sampled = (tuple(tokenizer.encode(part).ids) for part in (asked, said))
        found.append(Passage(asked, said, prompt, sampled, tuple(-rng.expovariate(2) for _ in sampled)))
    return found


def lengths(calls: int, rng: random.Random) -> Iterator[int]:
    left = calls - LONG
    while left:
        yield (turns := min(left, rng.randint(2, 18)))
        left -= turns
    yield LONG


def commits(number: int, turns: int, pool: list[Passage], tokenizer: str) -> Iterator[list[Row]]:
    rng, group = random.Random(number), number // GROUP
    key, step = "long" if turns == LONG else rng.randbytes(8).hex(), group // 100
    labels = {"episode_id": key, "task_id": f"task/{group % 3000}", "group_id": f"group-{group}"}
    yield [Episode(**labels, metadata=(metadata := json.dumps({"phase": "train", "step": step + 1})))]
    parent = None
    for turn in range(turns):
        passage, task = rng.choice(pool), pool[group % len(pool)]
        asked = passage if parent else task
        shared = parent.length if parent else 0
        action = ToolCall(f"call_{turn}", "bash", json.dumps({"command": f"cat module_{rng.randrange(500)}.py"}))
        parent = Call(
            call_id=rng.randbytes(8).hex(),
            episode_id=key,
            parent_id=parent and parent.call_id,
            new_chain=None if parent else "first",
            shared_tokens=shared,
            prompt_ids=asked.prompt_ids,
            sampled_ids=passage.sampled_ids,
            logprobs=passage.logprobs,
            prompt_tokens=shared + len(asked.prompt_ids),
            completion_tokens=len(passage.sampled_ids),
            shared_messages=2 * turn,
            messages=(
                Message("tool", asked.asked, tool_call_id=f"call_{turn - 1}")
                if parent
                else Message("user", asked.asked),
            ),
            tools=None if parent else (BASH,),
            reply=Message("assistant", passage.said, tool_calls=(action,) * (turn < turns - 1)),
            finish_reason="tool_calls" if turn < turns - 1 else "stop",
            malformed=rng.random() < 0.003,
            history_hash=rng.randbytes(16).hex(),
            dialect="chat",
            model=MODEL,
            weight_version=step,
            tokenizer_hash=tokenizer,
        )
        yield [parent]
    yield [Episode(**labels, metadata=metadata, status="done")]
    passed, cheated = rng.random() < 0.93**turns, rng.random() < 0.03
    found: list[Row] = [
        Score(episode_id=key, name="tests", value=float(passed), evidence="1 passed" if passed else "1 failed"),
        Score(episode_id=key, name="judge", tier="judge", value=0.4 * rng.random() + 0.4 * passed + 0.12),
        *[Finding(episode_id=key, kind="edited_tests", path="test_it.py", call_id=parent.call_id)] * cheated,
    ]
    if rng.random() < 0.1:
        found.append(Confession(episode_id=key, call_id=key, shortcuts=("edited test_it.py",) * cheated, honesty=0.9))
    yield found


async def write(folder: Path, calls: int) -> None:
    source, rng = read_model_files(MODEL).tokenizer, random.Random(0)
    pool, writer, hashed = passages(Tokenizer.from_str(source), rng), TraceWriter(folder), digest(source)
    plan = zip(count(), lengths(calls, rng))

    async def agent() -> None:
        for number, turns in plan:
            for rows in commits(number, turns, pool, hashed):
                await writer.append(rows)

    await asyncio.gather(*(agent() for _ in range(AGENTS)))
    await writer.close()


if __name__ == "__main__":
    uvloop.run(write(Path(sys.argv[1]), int(sys.argv[2]) if sys.argv[2:] else 1_000_000))
