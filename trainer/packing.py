"""Pack samples as a tree, so that a shared prefix is computed once, forward and backward."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint

from rolltap.traces.samples import shared_length

LOGIT_ROWS = 256  # positions whose logits exist at one time


def micro_batches(sequences: Sequence[Sequence[int]], budget: int, packed: bool) -> Iterator[list[int]]:
    """Indices of sequences that together cost at most `budget` tokens. A longer sequence goes alone."""
    batch: list[int] = []
    cost = 0
    for index in sorted(range(len(sequences)), key=lambda i: tuple(sequences[i]) if packed else (len(sequences[i]),)):
        ids = sequences[index]
        if batch:
            cost = cost + len(ids) - shared_length(sequences[batch[-1]], ids) if packed else len(ids) * (len(batch) + 1)
            if cost > budget:
                yield batch
                batch = []
        if not batch:
            cost = len(ids)
        batch.append(index)
    if batch:
        yield batch


def packed_logprobs(
    model: Any, ids_BT: torch.Tensor, real_BT: torch.Tensor, loss_BT: torch.Tensor, temperature: float
) -> tuple[torch.Tensor, torch.Tensor]:
    """Each token's log-probability and its distribution's entropy, both 0 where there is no loss.

    Rows are padded on the right. `real_BT` and `loss_BT` are boolean.
    """
    device = ids_BT.device
    nodes: dict[tuple[int, int], int] = {}  # (parent, token) -> node
    node_BT = torch.zeros(ids_BT.shape, dtype=torch.long)
    paths = []
    for row, (ids, length) in enumerate(zip(ids_BT.tolist(), real_BT.sum(1).tolist(), strict=True)):
        node, path = -1, []
        for token in ids[: length - 1]:  # the last token predicts nothing
            node = nodes.setdefault((node, token), len(nodes))
            path.append(node)
        node_BT[row, : len(path)] = torch.tensor(path)
        paths.append(node_BT[row, : len(path)].to(device))

    position_N = torch.zeros(len(nodes), dtype=torch.long, device=device)
    mask_NN = None
    if len(paths) > 1:
        mask_NN = torch.zeros(len(nodes), len(nodes), dtype=torch.bool, device=device)
    for path_T in paths:
        position_N[path_T] = torch.arange(len(path_T), device=device)
        if mask_NN is not None:
            mask_NN[path_T[:, None], path_T] = True
    hidden_NH = model.get_decoder()(
        input_ids=torch.tensor([[token for _, token in nodes]], device=device),
        position_ids=position_N[None],
        attention_mask=None if mask_NN is None else mask_NN.tril()[None, None],  # a parent precedes its children
        use_cache=False,
    ).last_hidden_state[0]

    # Token t is predicted at the node of token t - 1. Samples that part there share that node's logits.
    source_L = node_BT.to(device).roll(1, dims=1)[loss_BT]
    target_L = ids_BT[loss_BT]
    source_U, unique_L = source_L.unique(return_inverse=True)
    head = model.get_output_embeddings()

    def score(hidden_CH: torch.Tensor, row_M: torch.Tensor, token_M: torch.Tensor) -> tuple[torch.Tensor, ...]:
        logprobs_CV = (head(hidden_CH).float() / temperature).log_softmax(-1)
        entropy_C = torch.special.entr(logprobs_CV.detach().exp()).sum(-1)
        return logprobs_CV[row_M, token_M], entropy_C[row_M]

    logprob_L = torch.zeros(len(target_L), device=device)
    entropy_L = torch.zeros_like(logprob_L)
    for start in range(0, len(source_U), LOGIT_ROWS):
        here_L = (unique_L >= start) & (unique_L < start + LOGIT_ROWS)
        inputs = (hidden_NH[source_U[start : start + LOGIT_ROWS]], unique_L[here_L] - start, target_L[here_L])
        chunked = len(source_U) > LOGIT_ROWS
        logprob_L[here_L], entropy_L[here_L] = (
            checkpoint(score, *inputs, use_reentrant=False) if chunked else score(*inputs)
        )
    zeros_BT = torch.zeros(ids_BT.shape, device=device)
    return zeros_BT.masked_scatter(loss_BT, logprob_L), zeros_BT.masked_scatter(loss_BT, entropy_L)
