"""TRL's GRPOTrainer, fed with recorded samples. Every use of TRL's private methods is in this file.

TRL keeps the loss, the optimiser and the reporting. Its loop and rollouts are bypassed, since they allow one row for
each prompt, and an episode can have many chains.
"""

from collections.abc import Mapping, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import datasets
import numpy as np
import peft
import torch
import transformers
from torch.nn.utils.rnn import pad_sequence
from transformers.integrations.integration_utils import TensorBoardCallback
from trl.trainer.grpo_config import GRPOConfig
from trl.trainer.grpo_trainer import GRPOTrainer

from rolltap.gateway.engines.embedded.attention import avoid_cudnn_attention
from rolltap.gateway.engines.embedded.masks import Grammars
from rolltap.gateway.engines.embedded.models import load_model, supports_tree_mask
from rolltap.gateway.tokens.codec import Codec
from rolltap.gateway.tokens.model_files import read_model_files
from rolltap.orchestrator.config import Config
from rolltap.trainer.advantages import Batch
from rolltap.trainer.algorithms import PPO_CLIP, Loss
from rolltap.trainer.backends.base import Update
from rolltap.trainer.backends.data_parallel import MEASURES, DataParallel
from rolltap.trainer.backends.fast_lora import use_fast_lora
from rolltap.trainer.backends.optimiser_state import load_optimiser, save_optimiser
from rolltap.trainer.backends.reference import Reference
from rolltap.trainer.backends.sharding import shard
from rolltap.trainer.lora_targets import lora_targets
from rolltap.trainer.packing.forward_backward import TokenLoss, run_tree
from rolltap.trainer.packing.prefix_tree import padded_batches
from rolltap.trainer.packing.targets import Masks, Row, Targets, rows_of, token_logprobs

MAX_DRIFT = 20.0  # in log-probability. Far past the bound, and short of an overflow, whose gradient is NaN


def _never_called(**_: Any) -> list[float | None]:
    raise AssertionError("rewards come from the trace store")


def load_policy(config: Config, adapter: Path | None = None) -> Any:
    """Load the model with a trainable LoRA adapter: the one given, or the config's, or else a new one."""
    transformers.set_seed(config.seed)
    model = load_model(config.model.name, config.model.device, config.model.dtype)
    adapter = adapter or config.model.adapter
    if adapter:
        return peft.PeftModel.from_pretrained(model, str(adapter), is_trainable=True)
    rank = config.train.lora_rank
    targets = lora_targets(model, config.engine.kind)
    lora = peft.LoraConfig(r=rank, lora_alpha=2 * rank, target_modules=targets, task_type="CAUSAL_LM")
    return peft.get_peft_model(model, lora)


class EpisodeTrainer(GRPOTrainer):
    args: GRPOConfig

    def __init__(
        self,
        config: Config,
        policy: Any,
        folder: Path,
        *,
        reports: bool = False,
        data_parallel: DataParallel | None = None,
    ) -> None:
        """Build a trainer with an optimiser of its own, over the weights that take a gradient.

        `reports` turns `record` on. `data_parallel` shares the work, if `policy` comes from `load_policy(config)`.
        """
        arguments = GRPOConfig(
            output_dir=str(folder),
            seed=config.seed,
            max_steps=config.train.steps,
            learning_rate=config.train.learning_rate,
            lr_scheduler_type="linear",
            loss_type="dapo",
            beta=0.0,
            router_aux_loss_coef=0.0,  # it would count once for each micro-batch, however many there are
            temperature=config.rollout.temperature,
            disable_dropout=True,
            bf16=False,  # no autocast: the trainer computes in the sampler's precision
            use_cpu=policy.device.type == "cpu",
            activation_checkpointing=config.train.gradient_checkpointing,
            per_device_train_batch_size=2,  # TRL asks for these two, and for a data set. None is used
            num_generations=2,
            logging_strategy="no",
            save_strategy="no",
            report_to=list(config.train.report_to) if reports else [],
            run_name=config.name,
            disable_tqdm=True,
        )
        arguments._n_gpu = min(arguments.n_gpu, 1)  # else a second card would switch DataParallel on
        super().__init__(
            policy,
            reward_funcs=_never_called,
            args=arguments,
            train_dataset=datasets.Dataset.from_dict({"prompt": [""]}),
            processing_class=transformers.AutoTokenizer.from_pretrained(config.model.name),
        )
        avoid_cudnn_attention()
        use_fast_lora(policy)
        self.remove_callback(transformers.PrinterCallback)
        for callback in self.callback_handler.callbacks:
            if isinstance(callback, TensorBoardCallback):
                callback.logging_dir = str(folder / "tensorboard")  # its default is new at each start
        if config.train.gradient_checkpointing:
            policy.activation_checkpointing_enable()
        self.packed = supports_tree_mask(policy.config)
        self.current_gradient_accumulation_steps = 1
        self.create_optimizer_and_scheduler(config.train.steps)
        self._config = config
        self._policy = policy
        self._budget = config.train.micro_batch_tokens
        self._data_parallel = data_parallel
        self._scored: tuple[torch.Tensor, ...] = ()
        self._sums_M = torch.zeros(MEASURES, device=policy.device)  # tokens, entropy, gap, clipped, KL

    def _send_telemetry(self) -> None:
        """Send nothing. TRL would report the model's architecture and the hardware to the model hub."""

    def step(self, batch: Batch, loss: Loss = PPO_CLIP) -> Update:
        """Update the weights on one batch."""
        assert self.optimizer and self.lr_scheduler
        update = self.accumulate(batch, loss)
        torch.nn.utils.clip_grad_norm_(self._policy.parameters(), self.args.max_grad_norm)
        self.optimizer.step()
        self.lr_scheduler.step()
        self._policy.zero_grad()
        self.state.global_step += 1
        return update

    def save_state(self, folder: Path) -> None:
        save_optimiser(folder, self.state.global_step, self._policy, self.optimizer)

    def load_state(self, folder: Path) -> int:
        """Resume from `save_state`, and return its step. The caller loads the adapter's weights."""
        self.state.global_step = load_optimiser(folder, self._policy, self.optimizer, self.lr_scheduler)
        return int(self.state.global_step)

    def record(self, step: int, metrics: Mapping[str, float]) -> None:
        """Log a step's metrics to what `train.report_to` names."""
        reached = self.state.global_step
        self.state.global_step = step
        self.state.epoch = None  # type: ignore[assignment]  # else it is logged
        try:
            self.log(dict(metrics))
        finally:
            self.state.global_step = reached

    def accumulate(self, batch: Batch, loss: Loss = PPO_CLIP) -> Update:
        """Add the batch's gradient to the model's, and leave the weights as they are."""
        weights = [weight for weight in self._policy.parameters() if weight.requires_grad]
        if loss.kl:
            batch = batch.with_ties_trained()
        if self._data_parallel:
            own, *others = shard(batch, self._data_parallel.count + 1, self.packed)
            self._data_parallel.start(others, loss, weights)
            sums_M = self.compute(own, loss)
            sums_M += self._data_parallel.finish(weights)
        else:
            sums_M = self.compute(batch, loss)
        tokens, *sums = sums_M.tolist()
        entropy, gap, clipped, kl = (value / tokens if tokens else None for value in sums)
        gradients = [weight.grad for weight in weights if weight.grad is not None]
        return Update(
            entropy=entropy,
            logprob_gap=gap,
            trained_tokens=sum(sum(row.sample.loss_mask) for row in batch.trained),
            gradient_norm=float(torch.nn.utils.get_total_norm(gradients)),
            clipped=clipped,
            kl=kl if loss.kl else None,
        )

    def compute(self, batch: Batch, loss: Loss) -> torch.Tensor:
        """Do one process's part of `accumulate`. Returns its sums of tokens, entropy, gap, clipped tokens and KL."""
        self.epsilon_low = loss.clip_low
        self.epsilon_high = loss.clip_high
        self.args.delta = self._max_ratio = loss.max_ratio
        self.temperature = loss.temperature or self._config.rollout.temperature
        self.beta = loss.kl
        self._policy.train()
        self._sums_M.zero_()
        self._tokens = torch.tensor(float(batch.tokens), device=self._policy.device)
        for samples, trains in ((batch.trained, True), (batch.metrics_only, False)):
            masks = Masks(lambda: self._grammars)
            rows = rows_of([weighted for weighted in samples if 1 in weighted.sample.loss_mask], masks)
            reference_N = None
            if loss.kl and rows:
                with self._reference.in_place():
                    reference_N = self._logprobs(rows, masks)
            with torch.set_grad_enabled(trains):
                self._run(rows, masks, partial(self._loss, reference_N))
        self._metrics["train"].clear()
        torch.cuda.empty_cache()  # torch frees its cache only when it runs out itself, and the engine shares the card
        return self._sums_M.to("cpu", copy=True)

    @cached_property
    def _grammars(self) -> Grammars:
        codec = Codec(read_model_files(self._config.model.name), self._config.model.family)
        return Grammars(codec, self._policy.get_output_embeddings().out_features)

    @cached_property
    def _reference(self) -> Reference:
        return Reference(self._policy, self._config.model.adapter)

    @torch.no_grad()
    def _logprobs(self, rows: Sequence[Row], masks: Masks) -> torch.Tensor:
        """Return the log-probability of each token that carries loss, by its index."""
        logprobs_N = torch.empty(sum(len(row.position_L) for row in rows), device=self._policy.device)

        def keep(targets: Targets, logprob_L: torch.Tensor, _: torch.Tensor) -> torch.Tensor:
            logprobs_N[targets.index_L] = logprob_L.float()
            return logprobs_N.new_zeros(())

        self._run(rows, masks, keep)
        return logprobs_N

    def _run(self, rows: Sequence[Row], masks: Masks, token_loss: TokenLoss) -> None:
        if self.packed:
            run_tree(self._policy, rows, masks, self._budget, self.temperature, token_loss)
        else:
            self._run_padded(rows, masks, token_loss)

    def _run_padded(self, all_rows: Sequence[Row], masks: Masks, token_loss: TokenLoss) -> None:
        """Run a model that cannot share prefixes: by TRL's forward pass, unless a grammar must mask the logits."""
        device = self._policy.device
        for indices in padded_batches([len(row.ids_T) for row in all_rows], self._budget):
            rows = [all_rows[index] for index in indices]
            ids = [torch.from_numpy(row.ids_T) for row in rows]
            ids_BT = pad_sequence(ids, batch_first=True).to(device)
            real_BT = pad_sequence([ids_BT.new_ones(len(ids_T)) for ids_T in ids], batch_first=True)
            # Logits are needed only for the last K positions: from the first that carries loss in any row.
            first = min(int(row.position_L[0]) for row in rows)
            keep = ids_BT.shape[1] - first
            flat_L = np.concatenate([at * keep + row.position_L - first for at, row in enumerate(rows)])
            targets = Targets.of(np.concatenate([row.table_LF for row in rows]), device)
            mask_L = np.concatenate([row.mask_L for row in rows])
            if mask_L.any():
                output = self._policy(
                    input_ids=ids_BT, attention_mask=real_BT, use_cache=False, logits_to_keep=keep + 1
                )
                logits_BKV = output.logits[:, -keep - 1 : -1]
                logits_LV = logits_BKV.flatten(0, 1)[flat_L].float() / self.temperature
                row_L = torch.arange(len(flat_L), device=device)
                logprob_L, entropy_L = token_logprobs(logits_LV, masks.of(mask_L), row_L, targets.token_L)
            else:
                logprobs_BK, entropy_BK, _ = super()._get_per_token_logps_and_entropies(
                    self._policy, ids_BT, real_BT, keep, compute_entropy=True
                )
                assert entropy_BK is not None
                logprob_L = logprobs_BK.flatten()[flat_L]
                entropy_L = entropy_BK.flatten()[flat_L].detach()
            loss = token_loss(targets, logprob_L, entropy_L)
            if loss.requires_grad:
                torch.autograd.backward(loss)

    def _loss(
        self, reference_N: torch.Tensor | None, targets: Targets, logprob_L: torch.Tensor, entropy_L: torch.Tensor
    ) -> torch.Tensor:
        """Compute TRL's loss, with all the tokens as one row. That is exact, since DAPO's loss is a sum over tokens."""
        trainer_logprobs_L = logprob_L.detach()
        advantage_L = targets.advantage_L
        # An imitated token has no sampler, so its importance ratio is 1.
        is_imitated_L = targets.sampler_logprobs_L.isnan()
        sampler_logprobs_L = torch.where(is_imitated_L, trainer_logprobs_L, targets.sampler_logprobs_L)

        log_ratio_L = trainer_logprobs_L - sampler_logprobs_L
        ratio_L = log_ratio_L.exp()
        too_low_L = ratio_L < 1 - self.epsilon_low
        clipped_L = (advantage_L > 0) & (ratio_L > 1 + self.epsilon_high)
        clipped_L |= (advantage_L < 0) & (too_low_L | (ratio_L > self._max_ratio))
        all_L = torch.ones_like(trainer_logprobs_L)
        reference_L = trainer_logprobs_L if reference_N is None else reference_N[targets.index_L]
        reference_L = reference_L.minimum(trainer_logprobs_L + MAX_DRIFT)
        drift_L = reference_L - trainer_logprobs_L
        measures_ML = torch.stack([all_L, entropy_L, log_ratio_L.abs(), clipped_L, drift_L.expm1() - drift_L])
        self._sums_M += (measures_ML * targets.metric_weight_L).sum(1)

        inputs = {
            "prompt_ids": targets.token_L[None, :0],
            "prompt_mask": all_L[None, :0],
            "completion_ids": targets.token_L[None],
            "completion_mask": all_L[None],
            "old_per_token_logps": sampler_logprobs_L.maximum(trainer_logprobs_L - MAX_DRIFT)[None],
            "ref_per_token_logps": reference_L[None],
            "advantages": advantage_L[None],
            "num_items_in_batch": self._tokens,
        }
        self._scored = logprob_L[None], entropy_L[None]
        loss: torch.Tensor = self._compute_loss(self._policy, inputs)  # type: ignore[no-untyped-call]
        return loss

    def _get_per_token_logps_and_entropies(self, *_: Any, **__: Any) -> tuple[torch.Tensor, torch.Tensor, None]:
        """Hand `_compute_loss` the values that are already computed, in place of a forward pass."""
        logprob_1L, entropy_1L = self._scored
        self._scored = ()
        return logprob_1L, entropy_1L, None
