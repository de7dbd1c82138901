"""Logits for a few positions at a time, by the model's own code.

Many models do more than apply their output layer: Gemma caps the logits, and Granite, Cohere and Falcon-H1 scale them.
transformers has no method for that part alone, so the model runs with a decoder that returns the given states.
"""

from typing import Any

import peft
import torch

from rolltap.core.errors import RolltapError


def decoder_of(model: Any) -> Any:
    decoder = model.get_decoder()
    return decoder.model if hasattr(decoder, "lm_head") else decoder  # Llama 4 names itself as its decoder


def logits_from(policy: Any, output_type: type, hidden_CH: torch.Tensor) -> torch.Tensor:
    """Compute the logits of the decoder's last hidden states. `output_type` is the class that the decoder returns."""
    unread = [output_type(last_hidden_state=hidden_CH[None])]
    model: Any = policy.get_base_model() if isinstance(policy, peft.PeftModel) else policy
    decoder = decoder_of(model)
    forward = decoder.forward
    decoder.forward = lambda *_, **__: unread.pop()
    try:
        ids_1C = torch.zeros(1, len(hidden_CH), dtype=torch.long, device=hidden_CH.device)
        # TRL puts a forward of its own on the instance.
        logits_1CV: torch.Tensor = type(model).forward(model, input_ids=ids_1C, use_cache=False).logits
    finally:
        decoder.forward = forward
    if unread:
        raise RolltapError(f"{model.config.model_type} models cannot be trained: their logits bypass their decoder.")
    return logits_1CV.squeeze(0)
