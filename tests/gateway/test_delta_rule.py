"""The gated delta rule: its cost in plain PyTorch, and when the kernels are trusted."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers.models.qwen3_5.modeling_qwen3_5 import torch_recurrent_gated_delta_rule

from rolltap.gateway.engines.embedded import delta_rule
from rolltap.gateway.engines.embedded.delta_rule import Heads, Inputs, TorchRule, check_rule, choose_rule

HEADS = Heads(keys=1, values=2, key_width=8, value_width=6)


class TokenByToken:
    """transformers' own recurrence."""

    def scan(self, inputs, lengths, states):
        results = [
            torch_recurrent_gated_delta_rule(
                *(field[None] for field in run),
                initial_state=state[None],
                output_final_state=True,
                use_qk_l2norm_in_kernel=True,
            )
            for run, state in zip(inputs.split(lengths), states, strict=True)
        ]
        return torch.cat([output[0] for output, _ in results]), torch.cat([state for _, state in results])

    def step(self, inputs, states):
        return self.scan(inputs, [1] * len(states), states)


class LosesTheStatesGradient(TorchRule):
    def scan(self, inputs, lengths, states):
        outputs, last_states = super().scan(inputs, lengths, states)
        return outputs, last_states.detach() + 0 * last_states


class Written(TorchDispatchMode):
    """Counts the elements that all operators return."""

    elements = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        output = operator(*args, **kwargs or {})
        self.elements += sum(leaf.numel() for leaf in tree_leaves(output) if torch.is_tensor(leaf))
        return output


@pytest.mark.parametrize("piece", [20, 512])
def test_outputs_states_and_gradients_are_those_of_transformers_recurrence(monkeypatch, piece):
    monkeypatch.setattr(delta_rule, "PIECE", piece)
    monkeypatch.setattr(delta_rule, "KERNEL_TOLERANCE", 1e-5)
    check_rule(TokenByToken(), HEADS, torch.device("cpu"), torch.float32, backward=True)


def test_work_is_linear_in_the_tokens_and_little_but_the_inputs_is_kept():
    def cost(tokens):
        shapes = [(1, 8), (1, 8), (2, 6), (2,), (2,)]
        inputs = Inputs(*(torch.full((tokens, *shape), -0.1, requires_grad=True) for shape in shapes))
        kept = []
        with Written() as written:
            with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x.numel()) or x, lambda x: x):
                outputs, _ = TorchRule().scan(inputs, [tokens], torch.zeros(1, 2, 8, 6))
            outputs.sum().backward()
        assert sum(kept) < 1.1 * sum(field.numel() for field in inputs)
        return written.elements

    assert cost(4096) < 4.05 * cost(1024)


def _not_installed():
    raise ModuleNotFoundError("No module named 'fla'")


@pytest.mark.parametrize(
    ("kernels", "backward", "chosen", "warning"),
    [
        (TokenByToken, True, TokenByToken, ""),
        (LosesTheStatesGradient, False, LosesTheStatesGradient, ""),
        (LosesTheStatesGradient, True, TorchRule, "from PyTorch's"),
        (_not_installed, True, TorchRule, "pip install fla-core"),
    ],
)
def test_kernels_are_used_only_if_they_pass_a_trial(monkeypatch, capsys, kernels, backward, chosen, warning):
    monkeypatch.setattr(delta_rule, "KERNEL_DEVICES", ("cpu",))
    monkeypatch.setattr(delta_rule, "KernelRule", kernels)
    rule = choose_rule.__wrapped__(HEADS, torch.device("cpu"), torch.bfloat16, backward)
    assert type(rule) is chosen
    said = capsys.readouterr().err
    assert warning in said if warning else "warning:" not in said
