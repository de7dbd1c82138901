"""A whole training: gateway, agent, verifier, update and publication. It passes only if RL gains on held-out tasks.

The task is to name the colour in a box, which only the agent's tool can see. A small model is first taught by examples
that mostly give up, so it can use the tool and seldom does. RL must find that using it pays.
"""

import json
import random
import sys
from pathlib import Path
from statistics import fmean
from typing import Any

import aiohttp
import torch
import transformers
from card import now, peak_gib
from runner import add_row, shared_folder
from torch.nn.utils.rnn import pad_sequence

import rolltap
from rolltap.trainer.policy import MAX_GAP
from shapes import QWEN3_4B, chat_tokenizer, random_model, save_model

COLOURS = ("red", "green", "blue", "yellow", "black", "white", "pink", "brown")
SIZES = {"num_hidden_layers": 2, "hidden_size": 64, "intermediate_size": 128, "initializer_range": 0.1}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32}
TEACHING_STEPS = 200
EXAMPLES_PER_STEP = 24
TOOL_SHARE = 0.25  # of the examples
SPLITS = {"train": 128, "validation": 32, "heldout": 96}
MIN_GAIN = 0.4  # on a CPU, RL gains about 0.7. With shuffled rewards, success drifted by 0.2


def question(box: int) -> str:
    return f"What is in box {box}?"


def tool_result(colour: str) -> str:
    return f"It is\n{colour}"


def example(rng: random.Random) -> list[dict[str, str]]:
    box, colour = rng.randrange(100, 1000), rng.choice(COLOURS)
    texts = [question(box), "no idea"]
    if rng.random() < TOOL_SHARE:
        texts = [question(box), f"open {box}", tool_result(colour), colour]
    return [{"role": "assistant" if turn % 2 else "user", "content": text} for turn, text in enumerate(texts)]


def teach(device: str, folder: Path) -> None:
    """Train a new model on the examples, and save it."""
    rng = random.Random(0)
    words = [f"{message['role']}\n{message['content']}" for _ in range(100) for message in example(rng)]
    tokenizer = chat_tokenizer(words)
    shape = QWEN3_4B | SIZES | {"vocab_size": len(tokenizer)}
    model = random_model(shape, "cpu", torch.float32).to(device).train()  # the same start on every device
    optimiser = torch.optim.AdamW(model.parameters(), lr=5e-3, betas=(0.9, 0.95))
    schedule = transformers.get_linear_schedule_with_warmup(optimiser, TEACHING_STEPS // 10, TEACHING_STEPS)
    for _ in range(TEACHING_STEPS):
        examples = tokenizer.apply_chat_template([example(rng) for _ in range(EXAMPLES_PER_STEP)])["input_ids"]
        ids_BT = pad_sequence([torch.tensor(ids) for ids in examples], batch_first=True).to(device)
        turn_BT = (ids_BT == tokenizer.bos_token_id).cumsum(1)  # from 1, so the model's are the even ones
        ignored_BT = (turn_BT % 2 == 1) | (ids_BT == tokenizer.pad_token_id)
        model(ids_BT, labels=ids_BT.masked_fill(ignored_BT, -100)).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimiser.step()
        schedule.step()
        optimiser.zero_grad()
    save_model(model, folder, tokenizer)


async def agent(task: dict[str, Any], episode: Any) -> str:
    """Ask the model, and let it open one box. Returns its answer, for the task's verifier."""
    async with aiohttp.ClientSession(headers={"Authorization": f"Bearer {episode.api_key}"}) as session:

        async def ask(messages: list[dict[str, str]]) -> str:
            body = {"model": "policy", "messages": messages}
            async with session.post(f"{episode.base_url}/chat/completions", json=body) as response:
                if not response.ok:
                    raise RuntimeError(f"the gateway answered {response.status}: {await response.text()}")
                return (await response.json())["choices"][0]["message"]["content"] or ""

        asked = [{"role": "user", "content": task["instruction"]}]
        reply = await ask(asked)
        if reply != f"open {task['box']}":
            return reply
        result = {"role": "user", "content": tool_result(task["colour"])}
        return await ask([*asked, {"role": "assistant", "content": reply}, result])


def tasks() -> list[dict[str, Any]]:
    rng = random.Random(1)
    splits = [split for split, count in SPLITS.items() for _ in range(count)]
    rows = []
    for box, split in zip(rng.sample(range(100, 1000), len(splits)), splits, strict=True):
        colour = rng.choice(COLOURS)
        row = {"instruction": question(box), "expected_answer": colour, "match": "text", "split": split}
        rows.append(row | {"box": box, "colour": colour})
    return rows


def main(device: str) -> None:
    folder = shared_folder()
    started = now(device)
    teach(device, folder / "taught")
    taught = now(device)
    config = {
        "name": "loop",
        "runs": str(folder),
        "model": {"name": str(folder / "taught"), "device": device, "context_window": 256},
        "sandbox": {"kind": "unconfined"},  # nothing that the model writes is run
        "rollout": {"tasks_per_step": 6, "group_size": 8, "max_tokens": 8, "eval_temperature": 1, "concurrency": 96},
        "train": {"steps": 10, "learning_rate": 4e-3, "validate_every": 5},
    }
    try:
        report = rolltap.train(config, tasks=tasks(), rollout=agent)
    except BaseException:
        for log in folder.glob("loop/*.log"):  # the engine runs in the gateway's process
            print(f"{log.name}:\n{log.read_text()[-2000:]}")
        raise

    steps = [json.loads(line) for line in (folder / "loop" / "metrics.jsonl").read_text().splitlines()]
    before, after = report["heldout"]["before"], report["heldout"]["after"]
    gap = max(step["logprob_gap"] for step in steps)
    row = {
        "held-out tasks": report["heldout"]["n"],
        "success before RL": f"{before:.0%}",
        "after": f"{after:.0%}",
        "steps": len(steps),
        "largest log-probability gap": gap,
        "seconds to teach": taught - started,
        "seconds a step": fmean(step["seconds"] for step in steps),
        "trainer's peak GiB": peak_gib(device),
    }
    add_row("Loop", row)
    if report["heldout"]["n"] < SPLITS["heldout"] or any(step["unscored"] for step in steps):
        sys.exit("some episodes were left unscored")
    if not gap < MAX_GAP:
        sys.exit(f"the engine's log-probabilities are {gap:.2g} from the trainer's, and a run allows {MAX_GAP}")
    if not after - before >= MIN_GAIN:
        sys.exit(f"RL took held-out success from {before:.0%} to {after:.0%}, and must gain {MIN_GAIN:.0%}")


if __name__ == "__main__":
    main(sys.argv[1])
