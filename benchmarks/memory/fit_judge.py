"""Fit the adapter of memory's entailment judge, on the model-written files beside this one.

Run it, and then run it with --again. The second pass adds frames.jsonl: pairs that differ in one word, on which the
first errs. "I live in Y" replaces "I live in X", but "Y lives in Rome" does not replace "X lives in Rome".

The shipped adapter also trained on a second task, whose outputs are cut from it. So a new fit will differ a little.
"""

import json
import random
import sys
import time
from collections import Counter
from itertools import permutations, product
from pathlib import Path
from typing import Any

import numpy as np
import torch
from peft import LoraConfig, inject_adapter_in_model
from safetensors.torch import load_file, save_file

from rolltap.memory.models.encoder import Encoder, Network
from rolltap.memory.models.entailment import ADAPTER, MODEL, RELATIONS, features
from rolltap.memory.recall.changes import ALIKE
from rolltap.memory.settings import EMBEDDER

HERE = Path(__file__).parent
REPLACES, SAME, APART = range(len(RELATIONS))
RANK, BATCH, LAYERS, STRANGERS, NEIGHBOURS = 4, 32, range(4, 12), 1200, 45
FRAMED, REPLAYED = 3, 1500  # in the second pass: draws from each frame, and examples from the first
CHECKED = 16  # one line in this many is kept out of the fit

Example = tuple[str, str, int]


def lines_of(name: str) -> list[dict[str, Any]]:
    return [json.loads(line) for line in (HERE / name).read_text().splitlines()]


def related(line: dict[str, list[str]], draw: random.Random) -> list[Example]:
    if "together" in line:
        return [(a, b, APART) for a, b in permutations(line["together"], 2)]
    old, change, new = line["old"], line["change"], line["new"]
    beside = [draw.sample(pair, 2) for pair in product(old + change + new, line["beside"])]
    replacing = [*product(old, change + new), *draw.sample(list(product(new, old)), 2)]
    same = [*product(change, new), draw.sample(old, 2), draw.sample(new, 2)]
    groups = (replacing, REPLACES), (same, SAME), (draw.sample(beside, 9), APART)
    return [(a, b, label) for pairs, label in groups for a, b in pairs]


def strangers(lines: list[dict[str, list[str]]], draw: random.Random) -> list[Example]:
    """Statements that are alike enough to be judged, from lines whose questions show them to be about other things."""
    embed, lines = Encoder(EMBEDDER), [line for line in lines if "now" in line]
    topics = embed([" ".join(line["now"]) for line in lines])
    said = [(at, text) for at, line in enumerate(lines) for text in line["old"] + line["change"] + line["new"]]
    vectors, owners = embed([text for _, text in said]), [at for at, _ in said]
    alike = np.argwhere((vectors @ vectors.T > ALIKE + 0.1) & ((topics @ topics.T)[np.ix_(owners, owners)] < 0.45))
    return [(said[a][1], said[b][1], APART) for a, b in draw.sample(alike.tolist(), STRANGERS)]


def lived(facts: list[list[str]], draw: random.Random) -> list[Example]:
    """One person's facts, each as it was, its change, and as it is. They share a subject, and none replaces another."""
    others = [(a, b, APART) for one, other in permutations(facts, 2) for a, b in product(one, other)]
    own = [((old, change, REPLACES), (old, new, REPLACES), (change, new, SAME)) for old, change, new in facts]
    return [example for examples in own for example in examples] + draw.sample(others, NEIGHBOURS)


def framed(frame: dict[str, list[str]], draw: random.Random) -> list[Example]:
    if "both" in frame:
        return [(*map(text.format, draw.sample(frame["values"], 2)), APART) for text in frame["both"] * 2]
    old, new = draw.sample(frame["values"], 2)
    state, other, change = (draw.choice(frame[key]) for key in ("states", "states", "changes"))
    replacing = [(state.format(old), later.format(new), REPLACES) for later in (state, other, change)]
    return [*replacing, (change.format(new), other.format(new), SAME)]


def main() -> None:
    draw, statements = random.Random(0), lines_of("statements.jsonl")
    torch.manual_seed(0)
    fit, check = strangers([line for at, line in enumerate(statements) if at % CHECKED], draw), list[Example]()
    for at, line in enumerate(statements):
        (fit if at % CHECKED else check).extend(related(line, draw))
    for at, person in enumerate(lines_of("people.jsonl")):
        (fit if at % CHECKED else check).extend(lived(person["facts"], draw))
    if again := "--again" in sys.argv:
        frames = lines_of("frames.jsonl")
        frames += frames[:3] * 2 + frames[5:9] * 2  # homes and jobs are what changes most
        fit = draw.sample(fit, REPLAYED) + [example for frame in frames * FRAMED for example in framed(frame, draw)]

    network = Network(MODEL)
    targets = rf".*layer\.({'|'.join(map(str, LAYERS))})\..*(query_proj|value_proj|dense)"
    inject_adapter_in_model(LoraConfig(r=RANK, lora_alpha=2 * RANK, target_modules=targets), network.layers)
    head = torch.nn.Linear(2 * network.layers.config.hidden_size, len(RELATIONS))
    adapter = [weight for weight in network.layers.parameters() if weight.requires_grad]
    if again:
        saved = load_file(ADAPTER)
        head.load_state_dict({name: saved[f"head.{name}"] for name in ("weight", "bias")})
        for name, weight in network.layers.named_parameters():
            layer, _, part = name.partition(".lora_")
            if part:
                weight.data.copy_(saved[f"{layer}.weight.down"] if part[0] == "A" else saved[f"{layer}.weight.up"] / 2)

    def logits(batch: list[Example]) -> tuple[torch.Tensor, torch.Tensor]:
        pooled = features(*network.states(network.encoded([example[:2] for example in batch])))
        labels = torch.tensor([example[2] for example in batch])
        return head(pooled), labels

    fit.sort(key=lambda example: len(example[0] + example[1]) + draw.gauss(0, 6))
    draw.shuffle(batches := [fit[start : start + BATCH] for start in range(0, len(fit), BATCH)])
    optimizer = torch.optim.AdamW([*adapter, *head.parameters()], 5e-4 if again else 1e-3)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min((step + 1) / 10, 1 - step / len(batches)))
    began, losses = time.monotonic(), []
    for step, batch in enumerate(batches, 1):
        (loss := torch.nn.functional.cross_entropy(*logits(batch))).backward()
        torch.nn.utils.clip_grad_norm_([*adapter, *head.parameters()], 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        losses.append(loss.item())
        if step % 10 == 0:
            print(
                f"{step}/{len(batches)}: loss {np.mean(losses[-10:]):.3f}, {time.monotonic() - began:.0f} s", flush=True
            )

    weights = {f"head.{name}": weight for name, weight in head.state_dict().items()}
    for name, weight in network.layers.state_dict().items():
        if ".lora_A." in name:
            weights[name.partition(".lora_")[0] + ".weight.down"] = weight
        elif ".lora_B." in name:
            weights[name.partition(".lora_")[0] + ".weight.up"] = 2 * weight
    save_file({name: weight.half() for name, weight in weights.items()}, ADAPTER, {"model": MODEL})
    seen = Counter[tuple[int, int]]()
    with torch.no_grad():
        for start in range(0, len(check), BATCH):
            scores, labels = logits(check[start : start + BATCH])
            seen.update(zip(labels.tolist(), scores.argmax(1).tolist(), strict=True))
    for label, name in enumerate(RELATIONS):
        print(f"{name:9} of the lines kept out, judged as each: {[seen[label, verdict] for verdict in range(3)]}")


if __name__ == "__main__":
    main()
