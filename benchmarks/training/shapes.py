"""The shapes of published models, and random models of those shapes. Nothing is downloaded."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import tokenizers
import torch
import transformers

SMOLLM2_135M = {
    "model_type": "llama",
    "num_hidden_layers": 30,
    "vocab_size": 49152,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
}
QWEN3_4B = {
    "model_type": "qwen3",
    "num_hidden_layers": 36,
    "vocab_size": 151936,
    "hidden_size": 2560,
    "intermediate_size": 9728,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
}
QWEN3_5_4B = {  # its text model. Three layers in four have linear attention
    "model_type": "qwen3_5_text",
    "num_hidden_layers": 32,
    "vocab_size": 248320,
    "hidden_size": 2560,
    "intermediate_size": 9216,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "full_attention_interval": 4,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_conv_kernel_dim": 4,
}

CHAT_TEMPLATE = (
    "{% for message in messages %}<s>{{ message.role }}\n{{ message.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant\n{% endif %}"
)


def chat_tokenizer(texts: Iterable[str] = ()) -> Any:
    """Build a byte-level tokenizer, in which each word of these texts is one token, and so is each digit."""
    splitters = tokenizers.pre_tokenizers
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer = splitters.Sequence(
        [splitters.Digits(individual_digits=True), splitters.ByteLevel(add_prefix_space=False)]
    )
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    special = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"}
    trainer = tokenizers.trainers.BpeTrainer(
        special_tokens=list(special.values()), initial_alphabet=splitters.ByteLevel.alphabet(), show_progress=False
    )
    tokenizer.train_from_iterator(texts, trainer)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, chat_template=CHAT_TEMPLATE, **special)


def random_model(shape: Mapping[str, Any], device: str, dtype: torch.dtype = torch.bfloat16) -> Any:
    """Build a model whose special tokens are `chat_tokenizer`'s."""
    config = transformers.AutoConfig.for_model(
        **shape, max_position_embeddings=65536, tie_word_embeddings=True, bos_token_id=1, eos_token_id=2
    )
    torch.manual_seed(0)
    with torch.device(device):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)


def save_model(model: Any, folder: Path, tokenizer: Any = None) -> None:
    transformers.logging.disable_progress_bar()
    model.save_pretrained(folder)
    (tokenizer or chat_tokenizer()).save_pretrained(folder)
