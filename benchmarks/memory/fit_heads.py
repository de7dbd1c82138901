"""Fit the heads that read what a sentence or a question is about, on the model-written files beside this one.

Memory's thresholds and rules were set on development.jsonl, development_claims.jsonl and the claims among the bench's
own cases. So false claims are measured on claims.jsonl, which was written afterwards with no sight of the code.
"""

from collections import Counter

import numpy as np
import torch
from safetensors.torch import save_file

from fit_judge import lines_of
from rolltap.memory.models.classifiers import HEADS, LABELS, features
from rolltap.memory.models.encoder import Encoder
from rolltap.memory.settings import EMBEDDER

DECAY = 0.003
CHECKED = 8  # one line in this many is kept out of a first fit, to measure it

Example = tuple[int, str, str]  # the line that it is from, its text, its label


def examples() -> dict[str, list[Example]]:
    kind, view, change = list[Example](), list[Example](), list[Example]()
    about = [(at, str(line["text"]), str(line["about"])) for at, line in enumerate(lines_of("questions.jsonl"))]
    views = {"earlier_question": "past", "change_question": "change"}
    for at, line in enumerate(lines_of("sentences.jsonl")):
        text, label = str(line["text"]), str(line["kind"])
        kind.append((at, text, "none" if label.endswith("question") else label))
        about += [(at, text, "own")] * label.endswith("question")
        if label.endswith("question") or label == "none":
            view.append((at, text, views.get(label, "present")))
    for at, line in enumerate(lines_of("statements.jsonl")):
        if "together" in line:
            change += [(at, text, "no") for text in line["together"][:2]]
            continue
        kind += [(at, text, "fact") for text in (line["old"][1], *line["change"], line["new"][0])]
        kind += [(at, text, "none") for text in (line["now"][0], line["past"][1])]
        view += [(at, text, label) for name, label in (("now", "present"), ("past", "past")) for text in line[name]]
        about += [(at, text, "own") for text in (line["now"][0], line["past"][1], line["new"][0])]
        change += [(at, text, "yes") for text in line["change"]]
        change += [(at, text, "no") for text in (*line["old"], *line["new"])]
    for at, person in enumerate(lines_of("people.jsonl")):
        for old, changed, new in person["facts"]:
            change += [(at, old, "no"), (at, changed, "yes"), (at, new, "no")]
            kind.append((at, new, "fact"))
    return {"kind": kind, "view": view, "change": change, "about": about}


def fitted(rows: torch.Tensor, labels: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Logistic regression, with the classes weighted alike. The scaling of the features is folded into it."""
    centre, spread, counts = rows.mean(0), rows.std(0) + 1e-3, torch.bincount(labels)
    scaled, head = (rows - centre) / spread, torch.nn.Linear(rows.shape[1], len(counts))
    optimizer = torch.optim.LBFGS(head.parameters(), max_iter=200, line_search_fn="strong_wolfe")

    def loss() -> torch.Tensor:
        optimizer.zero_grad()
        total = torch.nn.functional.cross_entropy(head(scaled), labels, 1 / counts) + DECAY * head.weight.square().sum()
        total.backward()
        return total

    optimizer.step(loss)
    weight = head.weight.detach() / spread
    return weight, head.bias.detach() - weight @ centre


def main() -> None:
    torch.manual_seed(0)
    encoder, weights = Encoder(EMBEDDER), {}
    for name, found in examples().items():
        rows = torch.from_numpy(features(encoder, [text for _, text, _ in found])[0])
        labels = torch.tensor([LABELS[name].index(label) for _, _, label in found])
        checked = torch.from_numpy(np.array([at % CHECKED == 0 for at, _, _ in found]))
        verdicts = torch.nn.functional.linear(rows[checked], *fitted(rows[~checked], labels[~checked])).argmax(1)
        seen = Counter(zip(labels[checked].tolist(), verdicts.tolist(), strict=True))
        for at, label in enumerate(LABELS[name]):
            print(f"{name} {label:10} read as each: {[seen[at, verdict] for verdict in range(len(LABELS[name]))]}")
        weights[f"{name}.weight"], weights[f"{name}.bias"] = fitted(rows, labels)
    save_file(weights, HEADS, {"model": EMBEDDER})


if __name__ == "__main__":
    main()
