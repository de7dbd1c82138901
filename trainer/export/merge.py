"""`rolltap merge`: a run's adapter and its base model as one folder that plain transformers loads."""

import math
import os
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import peft
import torch
import transformers
from peft.tuners import lora

from rolltap.core.config_files import read_config
from rolltap.core.disk import atomic_folder
from rolltap.core.errors import RolltapError, describe
from rolltap.core.settings import validated
from rolltap.core.terminal import say, warn
from rolltap.gateway.engines.embedded.models import load_text_model
from rolltap.gateway.engines.tinker.weights import require_local
from rolltap.gateway.engines.weights import kind_of
from rolltap.gateway.settings import ModelSettings
from rolltap.gateway.tokens.codec import Codec
from rolltap.gateway.tokens.model_files import ModelFiles, read_model_files
from rolltap.orchestrator.config import RolloutSettings
from rolltap.orchestrator.folder import MODEL_FOLDER
from rolltap.trainer.checkpoints import OPTIMISER
from rolltap.trainer.export.tokenizer import disagreement, trial_prompt, write_tokenizer

MAX_DRIFT = 0.01  # of a logit. Rounding in float32 is a hundred times less


def merge(run: Path, out: Path, adapter: Path | None = None) -> None:
    """`adapter` is a checkpoint of either kind. A whole one has nothing to merge, and gets the other files."""
    checkpoint = _checkpoint(run, adapter)
    is_whole = kind_of(checkpoint) == "checkpoint"
    model, temperature = _settings(run, None if is_whole else checkpoint)
    require_local(model.adapter)
    if os.path.lexists(out):
        raise RolltapError(f"--out: {out} exists. Name a new folder.")
    if is_whole:
        with atomic_folder(out) as folder:
            write_whole_model(checkpoint, folder, model, temperature)
        say(f"{checkpoint} is a whole model, with no adapter to merge. It is copied to {out}")
        return
    files = read_model_files(model.name)
    codec = Codec(files, model.family)
    with atomic_folder(out) as folder:
        _, prompt_ids = trial_prompt(codec)
        merged, rounding = _merged(model, prompt_ids)
        merged.generation_config = _as_in_training(merged.generation_config, codec, temperature)
        try:
            merged.save_pretrained(folder)
        except Exception as error:  # safetensors has its own error for a full disk
            raise RolltapError(f"cannot write the weights for {out}: {describe(error)[:400]}") from error
        _write_checked_tokenizer(folder, files, codec)
    say(f"merged {model.adapter} and {model.name} into {out}")
    if rounding is not None:
        say(f"keep it in float32: bfloat16 would add an error of {rounding:.0%} of the adapter's change to the weights")


def write_whole_model(checkpoint: Path, folder: Path, model: ModelSettings, temperature: float) -> None:
    """Copy a checkpoint of full fine-tuning without its optimiser, and add what a merged model has beside weights."""
    files = read_model_files(model.name)
    codec = Codec(files, model.family)
    shutil.copytree(checkpoint, folder, ignore=shutil.ignore_patterns(OPTIMISER), dirs_exist_ok=True)
    generation = transformers.GenerationConfig.from_pretrained(checkpoint)
    _as_in_training(generation, codec, temperature).save_pretrained(folder)
    _write_checked_tokenizer(folder, files, codec)


def _as_in_training(base: Any, codec: Codec, temperature: float) -> transformers.GenerationConfig:
    """The base model's own settings, such as a top-k cut or a repetition penalty, had no part in training."""
    return transformers.GenerationConfig(
        bos_token_id=base.bos_token_id,
        pad_token_id=base.pad_token_id,
        eos_token_id=sorted(codec.stop_ids),
        do_sample=True,
        temperature=temperature,
        top_p=1.0,
        top_k=0,
    )


def _write_checked_tokenizer(folder: Path, files: ModelFiles, codec: Codec) -> None:
    write_tokenizer(folder, files, codec)
    if difference := disagreement(folder, codec):
        warn(f"{difference}. `rolltap serve` still gives the ids of training.")


def _checkpoint(run: Path, named: Path | None) -> Path:
    if not (run / "config.toml").is_file():
        raise RolltapError(f"{run} is not a run's folder: it has no config.toml. Name one such as runs/cpu.")
    results = [run / name for name in ("adapter", MODEL_FOLDER) if (run / name).is_dir()]
    if not named and not results:
        raise RolltapError(
            f"{run} has no adapter/ or model/, so it has not finished training. Name a checkpoint with --adapter."
        )
    checkpoint = named or results[0]
    if (checkpoint / "head.json").exists():
        raise RolltapError(f"--adapter: {checkpoint} holds a confession head, which would change the policy's answers")
    return checkpoint


def _settings(run: Path, adapter: Path | None) -> tuple[ModelSettings, float]:
    """Read only the model and the temperature from the run's config, since its tasks may have moved."""
    path = run / "config.toml"
    config = read_config(path)
    model = validated(ModelSettings, config.get("model", {}) | {"adapter": adapter, "head": None}, str(run))
    rollout = {key: value for key, value in config.get("rollout", {}).items() if key == "temperature"}
    return model, validated(RolloutSettings, rollout, str(path)).temperature


@torch.no_grad()
def _merged(settings: ModelSettings, ids: Sequence[int]) -> tuple[Any, float | None]:
    """Merge in float32, since fewer bits round a small adapter away. Returns the model, and bfloat16's error."""
    try:
        base = load_text_model(settings.name, torch.float32)
        model: Any = peft.PeftModel.from_pretrained(
            base, str(settings.adapter), torch_device="cpu", strict_adapter_check="error"
        ).eval()
        before = model(torch.tensor([ids])).logits
        rounding = _bfloat16_error(model)
        merged = model.merge_and_unload(safe_merge=True)
    except Exception as error:
        raise RolltapError(f"cannot merge {settings.adapter} into {settings.name}: {describe(error)[:400]}") from error
    after = merged(torch.tensor([ids])).logits
    drift = (after - before).abs().max().item()
    if not drift < MAX_DRIFT:  # NaN fails too
        raise RolltapError(
            f"merging {settings.adapter} moved a logit by {drift:.2g}, as when an adapter changes one of two layers "
            "that share their weights. Serve it unmerged, with --adapter."
        )
    return merged, rounding


def _bfloat16_error(model: Any) -> float | None:
    """Return the norm of the rounding in the merged layers, over the norm of the adapter's change to them."""
    error = change = 0.0
    for layer in model.modules():
        if not isinstance(layer, lora.Linear):
            continue
        base = layer.get_base_layer()
        if isinstance(base, torch.nn.Linear):
            delta = layer.get_delta_weight(model.active_adapter)
            weight = base.weight + delta
            error += (weight.bfloat16().float() - weight).square().sum().item()
            change += delta.square().sum().item()
    return math.sqrt(error / change) if change else None
