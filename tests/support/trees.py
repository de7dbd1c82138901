"""Samples that branch at random, and one simple loss's gradient with and without the prefix tree."""

import peft
import tokenizers
import torch
import transformers

from rolltap.traces.types import Sample
from rolltap.trainer.advantages import TrainingSample
from rolltap.trainer.lora_targets import lora_targets
from rolltap.trainer.packing.forward_backward import run_tree
from rolltap.trainer.packing.targets import Masks, rows_of

TEMPERATURE = 0.7


def with_lora(model):
    targets = lora_targets(model, "embedded")
    lora = peft.LoraConfig(r=2, target_modules=targets, task_type="CAUSAL_LM", init_lora_weights=False)
    return peft.get_peft_model(model, lora)


def prefixes(sequences):
    return {tuple(ids[: end + 1]) for ids in sequences for end in range(len(ids))}


def random_tree(rng, count, most, prompt=12):
    """Each sample leaves an earlier one anywhere after the prompt, or repeats it, or ends within it, or is apart."""
    sequences, samples = [rng.choices(range(3, 64), k=prompt + most)], []
    while len(sequences) < count:
        ids = rng.choice(sequences)
        kept = ids[: rng.choice([0, len(ids), *(rng.randint(min(prompt, len(ids)), len(ids)) for _ in range(4))])]
        sequences.append(
            kept + rng.choices(range(3, 64), k=rng.randint(0 if kept else 2, most) * (rng.random() < 0.8 or not kept))
        )
    for ids in sequences:
        mask = (0, *(int(rng.random() < 0.4) for _ in ids[2:]), 1)
        samples.append(TrainingSample(Sample("e", tuple(ids), mask, ()), rng.uniform(-1, 1)))
    return samples


def taken_gradient(policy):
    gradient = torch.cat([p.grad.flatten() for p in policy.parameters() if p.requires_grad])
    policy.zero_grad()
    assert gradient.norm() > 0.01
    return gradient


def plain_gradient(policy, samples):
    for weighted in samples:
        ids_T, mask_T = torch.tensor([weighted.sample.input_ids, weighted.sample.loss_mask], device=policy.device)
        logits_TV = policy(ids_T[None]).logits[0, :-1].float() / TEMPERATURE
        loss_T = torch.nn.functional.cross_entropy(logits_TV, ids_T[1:], reduction="none")
        (weighted.advantage * (loss_T * mask_T[1:]).sum() / 100).backward()
    return taken_gradient(policy)


def tree_gradient(policy, samples, budget, run=run_tree):
    def loss(targets, logprob_L, _):
        return -(targets.advantage_L @ logprob_L) / 100

    masks = Masks(grammars=None)
    run(policy, rows_of(samples, masks), masks, budget, TEMPERATURE, loss)
    return taken_gradient(policy)


def save_with_tokenizer(model, folder):
    """The trainer never tokenises, but TRL wants a tokenizer."""
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"<pad>": 0, "<s>": 1, "</s>": 2}, "<pad>"))
    special = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"}
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, **special).save_pretrained(folder)
    model.save_pretrained(folder)
