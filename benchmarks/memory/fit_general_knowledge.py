"""Fit the head that tells a question of general knowledge, on the model-labelled files beside this one.

Memory's thresholds were set on development.jsonl, development_claims.jsonl and LoCoMo's conversations 41 to 48. No
weight is fitted to LoCoMo.
"""

import torch
from safetensors.torch import save_file

from fit_judge import lines_of
from rolltap.memory.models.decisions import GENERAL
from rolltap.memory.models.encoder import Encoder
from rolltap.memory.models.general_knowledge import HEAD, features
from rolltap.memory.settings import EMBEDDER

DECAY = 0.003
CHECKED = 8  # one example in this many is kept out of a first fit, to measure it


def examples() -> list[tuple[str, bool]]:
    found = [(line["text"], line["about"] == "world") for line in lines_of("questions.jsonl")]
    for line in lines_of("statements.jsonl"):
        if "now" in line:
            found += [(text, False) for text in (line["now"][0], line["past"][1], line["new"][0])]
    return found


def fitted(rows: torch.Tensor, labels: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Fit a logistic regression, with the classes weighted alike. The scaling of the features is folded into it."""
    centre = rows.mean(0)
    spread = rows.std(0) + 1e-3
    scaled = (rows - centre) / spread
    weights = torch.where(labels, 0.5 / labels.float().mean(), 0.5 / (~labels).float().mean())
    head = torch.nn.Linear(rows.shape[1], 1)
    optimizer = torch.optim.LBFGS(head.parameters(), max_iter=200, line_search_fn="strong_wolfe")

    def loss() -> torch.Tensor:
        optimizer.zero_grad()
        error = torch.nn.functional.binary_cross_entropy_with_logits(head(scaled)[:, 0], labels.float(), weights)
        total = error + DECAY * head.weight.square().sum()
        total.backward()
        return total

    optimizer.step(loss)
    weight = head.weight.detach()[0] / spread
    return weight, head.bias.detach() - weight @ centre


def main() -> None:
    torch.manual_seed(0)
    texts, is_general = zip(*examples(), strict=True)
    rows = torch.from_numpy(features(Encoder(EMBEDDER), texts))
    labels = torch.tensor(is_general)
    checked = torch.arange(len(labels)) % CHECKED == 0
    weight, bias = fitted(rows[~checked], labels[~checked])
    verdicts = (rows[checked] @ weight + bias).sigmoid() >= GENERAL
    for name, own in (("general", labels[checked]), ("other", ~labels[checked])):
        print(f"of {own.sum()} {name} questions kept out, {verdicts[own].sum()} are taken for general")
    weight, bias = fitted(rows, labels)
    save_file({"weight": weight, "bias": bias}, HEAD, {"model": EMBEDDER})


if __name__ == "__main__":
    main()
