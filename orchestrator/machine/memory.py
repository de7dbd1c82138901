"""Estimate a training's GPU memory from the model's config.json, and size its batches to the card.

The estimates count tensors as the code holds them, and err on the high side. `make gpu-check` prints them beside a
card's own figures.

For Qwen3-4B, each token of the context window costs the trainer 0.6 MB. On a CPU, the estimate for a small model is 1.3
to 1.7 times what an update allocates. Half of the embedded engine's cache for Qwen3.5 holds recurrent states, which
take 52 MB each for the 4B model, and a call needs room for two.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

from rolltap.core.errors import RolltapError
from rolltap.gateway.settings import ModelSettings
from rolltap.gateway.tokens.model_files import read_model_files
from rolltap.orchestrator.config import Config, TrainSettings
from rolltap.orchestrator.machine.card import GIB, Card, find_card

MICRO_BATCHES = (8192, 4096, 2048, 1024)  # a larger one is no faster
USUAL_SAMPLE = 8192  # tokens, where model.context_window does not bound them

_PROCESS_BYTES = GIB  # a CUDA context, with its libraries' workspaces
_ENGINE_WORKING_BYTES = 2 * GIB  # activations, logits and CUDA graphs
_ENGINE_SHARE = 0.45
_FRAGMENTATION = 1.15  # what torch's allocator reserves, for each byte in use
_LOGIT_BYTES = 256 * 20  # for each word of the vocabulary: 256 rows at a time, in several float32 copies
_TRAINED_BYTES = 16  # for each parameter: itself, its gradient and Adam's two moments
_GRADIENT_BYTES = 4  # for each gathered parameter, in the buffer that the ranks add up


@dataclass(frozen=True)
class Shape:
    """What a model's memory depends on. Sizes are in bytes."""

    weights: int
    parameters: int
    gathered_parameters: int  # that FSDP holds whole at one time: two layers, and all that is in no layer
    adapter_parameters: int  # for each unit of LoRA rank
    vocabulary: int
    window: int
    # For each token:
    cache: int  # keys and values, of all layers
    layer_inputs: int  # of all layers, which is what gradient checkpointing keeps
    activations: int  # of one layer
    layers: int

    @classmethod
    def of(cls, settings: ModelSettings) -> Self:
        """Build the model with no storage, which downloads no weights."""
        import torch
        import transformers
        from transformers.modeling_layers import GradientCheckpointingLayer

        config = transformers.AutoConfig.from_pretrained(settings.name).get_text_config()
        with torch.device("meta"):
            model: Any = transformers.AutoModelForCausalLM.from_config(config)
        width = 4 if settings.dtype == "float32" else 2
        linears = [module for module in model.get_decoder().modules() if isinstance(module, torch.nn.Linear)]
        hidden = config.hidden_size
        heads = config.num_attention_heads
        layers = config.num_hidden_layers
        kinds = getattr(config, "layer_types", None) or ["full_attention"] * layers
        head_size = cached_values = 0
        for at, kind in enumerate(kinds):
            layer = config.per_layer_config[at]  # Gemma 4's heads differ from layer to layer
            size = getattr(layer, "head_dim", None) or hidden // heads
            head_size = max(head_size, size)
            if kind in ("full_attention", "sliding_attention"):
                cached_values += 2 * (getattr(layer, "num_key_value_heads", None) or heads) * size
        intermediate = getattr(config, "intermediate_size", None) or 4 * hidden
        blocks = [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]
        sizes = sorted(sum(weight.numel() for weight in block.parameters()) for block in blocks)
        return cls(
            weights=width * model.num_parameters(),
            parameters=model.num_parameters(),
            gathered_parameters=model.num_parameters() - sum(sizes[:-2]),
            adapter_parameters=sum(linear.in_features + linear.out_features for linear in linears),
            vocabulary=config.vocab_size,
            window=settings.context_window or getattr(config, "max_position_embeddings", USUAL_SAMPLE),
            cache=width * cached_values,
            layer_inputs=width * layers * hidden,
            activations=width * (23 * hidden + 5 * intermediate + 6 * heads * head_size),
            layers=layers,
        )


def update_bytes(shape: Shape, train: TrainSettings, sample_tokens: int, ranks: int = 1) -> int:
    """Estimate the peak of a rank's tensors in an update, weights included, by the tokens of its longest sample.

    A long sample is cut into micro-batches, but all of them are held until its backward pass.
    """
    held_tokens = max(train.micro_batch_tokens, sample_tokens + train.micro_batch_tokens // 2)
    kept = shape.layer_inputs if train.gradient_checkpointing else shape.layers * shape.activations
    held = held_tokens * (kept + 3 * shape.cache)  # keys and values have a float32 gradient
    backward = 2 * shape.activations * train.micro_batch_tokens  # one layer's activations and their gradients
    backward += sample_tokens * shape.activations // 5  # and its copies of the keys and values
    logits = _LOGIT_BYTES * shape.vocabulary  # which are gone before the layers' backward pass
    adapter = 0 if train.weights == "full" else _TRAINED_BYTES * train.lora_rank * shape.adapter_parameters // ranks
    return _model_bytes(shape, train, ranks) + adapter + held + max(backward, logits)


def _model_bytes(shape: Shape, train: TrainSettings, ranks: int) -> int:
    """Estimate what a rank holds of the model's own weights, with their gradients and moments if they are trained."""
    gathered = shape.weights * shape.gathered_parameters // shape.parameters
    if train.weights == "full":
        shards = _TRAINED_BYTES * shape.parameters // ranks
        return shards + 2 * gathered + _GRADIENT_BYTES * shape.gathered_parameters
    return shape.weights if ranks == 1 else shape.weights // ranks + gathered


def sized_for_card(config: Config, say: Callable[[str], None], ranks: int = 1) -> Config:
    """Choose the micro-batch, gradient checkpointing and the engine's part of the card, where the config does not.

    Raises if the run cannot fit. Without a GPU, or with the user's own backend, the config stays as it is.
    Under a launcher, all ranks take the sizes of rank 0, whose card also has the engine.
    """
    card = _less_teacher(find_card(config.model.device), config)
    if not card or not card.total_bytes or not card.free_bytes or config.train.backend != "trl":
        return config
    read_model_files(config.model.name)  # raises a clear error if there is no such model
    shape = Shape.of(config.model)
    longest = _longest_sample(config, shape)
    engine_min, engine_max = _engine_needs(config, shape, card.total_bytes, longest)
    trainer_bytes = partial(_trainer_bytes, shape, ranks=ranks, has_head=config.has_own_head)

    choices = _choices(config.train, is_bounded=longest == shape.window)
    smallest = choices[-1]
    short_sample = min(longest, smallest.micro_batch_tokens)
    if trainer_bytes(smallest, short_sample) + engine_min > card.free_bytes:
        raise RolltapError(_too_small(config, card, needed=trainer_bytes(smallest, longest) + engine_min))

    # Sampling takes most of a step, so the engine keeps its share of the card before the trainer gets faster.
    engine_share = min(engine_max, round(_ENGINE_SHARE * card.free_bytes))
    room = card.free_bytes - max(engine_min, engine_share)
    train = next((choice for choice in choices if trainer_bytes(choice, longest) <= room), smallest)
    trainer = trainer_bytes(train, longest)
    say(
        f"{card.name}: {card.free_bytes / GIB:.1f} GiB free. The trainer should need {trainer / GIB:.1f} GiB, with "
        f"micro-batches of {train.micro_batch_tokens} tokens and episodes of up to {longest}."
    )
    if trainer + engine_min > card.free_bytes:
        say("warning: an episode of that length would not fit beside the engine. Lower model.context_window.")

    chosen: dict[str, Any] = {"train": train}
    engine = max(engine_min, min(engine_max, card.free_bytes - trainer))
    if _starts_vllm(config) and "memory_share" not in config.vllm.model_fields_set:
        share = math.floor(1000 * (engine - _PROCESS_BYTES) / card.total_bytes) / 1000
        chosen["vllm"] = config.vllm.model_copy(update={"memory_share": share})
    if config.engine.kind == "embedded" and not config.engine.cache_gb:
        cache = engine // _embedded_engines(config) - _engine_bytes(shape, cached_tokens=0)
        chosen["engine"] = config.engine.model_copy(update={"cache_gb": math.ceil(10 * cache / GIB) / 10})
    return config.model_copy(update=chosen)


def _less_teacher(card: Card | None, config: Config) -> Card | None:
    """Take the weights of any teacher from the card's free memory."""
    if not (card and card.free_bytes and config.teacher):
        return card
    read_model_files(config.teacher.name)  # raises a clear error if there is no such model
    teacher_bytes = Shape.of(config.teacher.beside(config.model)).weights
    return replace(card, free_bytes=max(card.free_bytes - teacher_bytes, 1))


def require_embedded_fits(config: Config, reason: str) -> None:
    """Refuse to fall back to the embedded engine if its cache would not hold one group's episodes."""
    card = find_card(config.model.device)
    if not card or not card.total_bytes:
        return
    shape = Shape.of(config.model)
    cache = max(0, card.total_bytes - 2 * (shape.weights + _PROCESS_BYTES)) // 3  # as that engine sizes it
    if config.engine.cache_gb:
        cache = round(config.engine.cache_gb * GIB)
    cached_tokens = cache // shape.cache
    group_tokens = config.rollout.group_size * _longest_sample(config, shape)
    if cached_tokens < group_tokens:
        raise RolltapError(
            f"vLLM cannot be used: {reason}\nThe embedded engine cannot carry this run in its place: on {card.name} "
            f"it would cache {cached_tokens:,} tokens, and one group's episodes may hold {group_tokens:,}. "
            "Mend vLLM's fault, or set engine.kind=embedded to run slowly all the same."
        )


def _longest_sample(config: Config, shape: Shape) -> int:
    return config.model.context_window or min(shape.window, USUAL_SAMPLE)


def _starts_vllm(config: Config) -> bool:
    return config.engine.kind == "vllm" and not config.engine.url


def _embedded_engines(config: Config) -> int:
    """A confession head gets one more, with weights and a cache of its own. So does each version that is served."""
    if config.learn:
        return 1 + config.learn.engines
    return 2 if config.has_own_head else 1


def _engine_needs(config: Config, shape: Shape, card_bytes: int, longest: int) -> tuple[int, int]:
    """Estimate the least and the most bytes that the engine can use: to cache one episode, and a whole step."""
    episodes = config.rollout.tasks_per_step * config.rollout.group_size
    most = _engine_bytes(shape, cached_tokens=episodes * longest)
    if config.engine.kind == "embedded":
        count = _embedded_engines(config)
        if config.engine.cache_gb:
            fixed = _engine_bytes(shape, cached_tokens=0) + round(config.engine.cache_gb * GIB)
            return count * fixed, count * fixed
        return count * _engine_bytes(shape, cached_tokens=longest), count * most
    if not _starts_vllm(config):
        return 0, 0
    if "memory_share" in config.vllm.model_fields_set:
        fixed = _PROCESS_BYTES + round(config.vllm.memory_share * card_bytes)
        return fixed, fixed
    least = _engine_bytes(shape, cached_tokens=shape.window)  # vLLM does not start with less
    return least, max(least, most)


def _choices(train: TrainSettings, is_bounded: bool) -> list[TrainSettings]:
    """List the settings to try, from the fastest to the smallest. What the user has set stays."""
    given = train.model_fields_set
    sizes = [train.micro_batch_tokens] if "micro_batch_tokens" in given else MICRO_BATCHES
    checkpointing = [False, True] if is_bounded else [True]  # without it, one long episode can fill any card
    if "gradient_checkpointing" in given:
        checkpointing = [train.gradient_checkpointing]
    return [
        train.model_copy(update={"micro_batch_tokens": size, "gradient_checkpointing": recomputes})
        for recomputes in checkpointing
        for size in sizes
    ]


def _trainer_bytes(shape: Shape, train: TrainSettings, sample_tokens: int, ranks: int, has_head: bool) -> int:
    model = _model_bytes(shape, train, ranks)
    beyond_model = update_bytes(shape, train, sample_tokens, ranks) - model
    if has_head:  # rank 0 trains it alone, on a whole model
        model = max(model, shape.weights)
    return _PROCESS_BYTES + model + round(_FRAGMENTATION * beyond_model)


def _engine_bytes(shape: Shape, cached_tokens: int) -> int:
    return _PROCESS_BYTES + shape.weights + _ENGINE_WORKING_BYTES + cached_tokens * shape.cache


def _too_small(config: Config, card: Card, needed: int) -> str:
    assert card.total_bytes and card.free_bytes
    remedies = ["lower model.context_window", "take a smaller model, as configs/gpu-24gb.toml does"]
    if config.train.weights == "full":
        remedies.insert(0, "shard it over more cards")
    if "memory_share" in config.vllm.model_fields_set:
        remedies.insert(0, "leave vllm.memory_share out")
    if card.free_bytes < 0.9 * card.total_bytes:
        remedies.insert(0, "stop the other programs that nvidia-smi lists")
    return (
        f"{config.model.name} needs about {needed / GIB:.0f} GiB to train, and {card.name} has "
        f"{card.free_bytes / GIB:.0f} free, of {card.total_bytes / GIB:.0f}. To make it fit, {', or '.join(remedies)}."
    )
