"""TRL's GRPOTrainer, fed with recorded samples. Every use of TRL's private methods is in this file.

TRL keeps the loss, the optimiser and the reporting. Its loop and rollouts are bypassed, since they allow one row for
each prompt, and an episode can have many chains.

Tokens reach TRL in one row, a few at a time, so its loss must be a sum over tokens. A mean by sequence is therefore a
weight on each token, and a sequence's ratio is measured first and given to each of its tokens.
"""

from collections.abc import Mapping, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

import datasets
import peft
import torch
import transformers
from transformers.integrations.integration_utils import TensorBoardCallback
from trl.trainer.grpo_config import GRPOConfig
from trl.trainer.grpo_trainer import GRPOTrainer

from rolltap.core.errors import RolltapError, describe
from rolltap.gateway.engines.embedded.attention import avoid_cudnn_attention
from rolltap.gateway.engines.embedded.masks import Grammars
from rolltap.gateway.engines.embedded.models import load_model, supports_tree_mask
from rolltap.gateway.tokens.codec import Codec
from rolltap.gateway.tokens.model_files import read_model_files
from rolltap.orchestrator.config import Config
from rolltap.trainer.advantages import Batch, TrainingSample
from rolltap.trainer.algorithms import PPO_CLIP, Loss
from rolltap.trainer.backends.base import Update
from rolltap.trainer.backends.fast_lora import use_fast_lora
from rolltap.trainer.backends.lockstep import Lockstep
from rolltap.trainer.backends.optimiser_state import load_optimiser, save_optimiser
from rolltap.trainer.backends.reference import Reference
from rolltap.trainer.backends.sequences import Sequences
from rolltap.trainer.backends.sharding import shard
from rolltap.trainer.backends.shards import whole
from rolltap.trainer.lora_targets import lora_targets
from rolltap.trainer.packing.forward_backward import TokenLoss, measure_logprobs, run_padded, run_tree
from rolltap.trainer.packing.targets import Masks, Row, Targets, rows_of

MAX_DRIFT = 20.0  # in log-probability. Far past the bound, and short of an overflow, whose gradient is NaN
MEASURES = 5  # the sums that are kept beside the gradient


class _Measured(NamedTuple):
    """What passes with no gradient found, by each token's index. None where the loss has no need of it."""

    reference_N: torch.Tensor | None = None  # the untrained model's log-probability
    log_ratio_N: torch.Tensor | None = None  # of the token's whole sequence
    excess_kl_N: torch.Tensor | None = None  # likewise


def _never_called(**_: Any) -> list[float | None]:
    raise AssertionError("rewards come from the trace store")


def is_clipped(loss: Loss, ratio_L: torch.Tensor, advantage_L: torch.Tensor) -> torch.Tensor:
    if loss.tis_cap is not None:
        return (advantage_L != 0) & (ratio_L > loss.tis_cap)
    if loss.objective == "cispo":
        return (advantage_L != 0) & (ratio_L > loss.max_ratio)
    rose_L = (advantage_L > 0) & (ratio_L > 1 + loss.clip_high)
    fell_L = (advantage_L < 0) & (ratio_L < 1 - loss.clip_low)
    return rose_L | fell_L | ((advantage_L < 0) & (ratio_L > loss.max_ratio))


def load_policy(config: Config, adapter: Path | None = None) -> Any:
    """Load the model with a trainable LoRA adapter: the one given, or the config's, or else a new one."""
    transformers.set_seed(config.seed)
    return with_adapter(load_model(config.model.name, config.model.device, config.model.dtype), config, adapter)


def with_adapter(model: Any, config: Config, adapter: Path | None) -> Any:
    adapter = adapter or config.model.adapter
    if adapter:
        try:
            return peft.PeftModel.from_pretrained(model, str(adapter), is_trainable=True, strict_adapter_check="error")
        except RuntimeError as error:
            raise RolltapError(f"cannot load {adapter} onto {config.model.name}: {describe(error)[:400]}") from error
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
        lockstep: Lockstep | None = None,
    ) -> None:
        """Build a trainer with an optimiser of its own, over the weights that take a gradient.

        `reports` turns `record` on. With the `lockstep` that sharded the policy, every rank must make the same calls.
        """
        arguments = GRPOConfig(
            output_dir=str(folder),
            seed=config.seed,
            max_steps=config.train.steps,
            learning_rate=config.train.learning_rate,
            lr_scheduler_type="linear",
            beta=0.0,  # else TRL adds a reference adapter, which would be saved with the policy
            vllm_importance_sampling_correction=True,
            vllm_importance_sampling_mode="token_truncate",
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
        self._lockstep = lockstep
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

    def save_state(self, folder: Path, writes: bool = True) -> None:
        save_optimiser(folder, self.state.global_step, self._policy, self.optimizer, writes)

    def load_state(self, folder: Path) -> int:
        """Resume from `save_state`, and return its step. The caller loads the weights."""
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
        if self._lockstep:
            ranks = self._lockstep.ranks
            own = shard(batch, ranks.size, self.packed, loss)[ranks.rank]
            sums_M = ranks.add_up(self.compute(own, loss))
        else:
            sums_M = self.compute(batch, loss)
        tokens, *sums = sums_M.tolist()
        entropy, gap, clipped, kl = (value / tokens if tokens else None for value in sums)
        gradients = [weight.grad for weight in weights if weight.grad is not None]
        return Update(
            entropy=entropy,
            logprob_gap=gap,
            trained_tokens=sum(sum(row.sample.loss_mask) for row in batch.trained),
            gradient_norm=float(whole(torch.nn.utils.get_total_norm(gradients))),
            clipped=clipped,
            kl=kl if loss.kl else None,
        )

    def compute(self, batch: Batch, loss: Loss) -> torch.Tensor:
        """Do one process's part of `accumulate`. Returns its sums of tokens, entropy, gap, clipped tokens and KL."""
        is_cispo = loss.objective == "cispo"
        self.loss_type = "cispo" if is_cispo else "dapo"
        self.epsilon_low = loss.clip_low
        self.epsilon_high = loss.max_ratio if is_cispo else loss.clip_high
        self.args.delta = loss.max_ratio
        self.vllm_importance_sampling_clip_max = loss.tis_cap
        self.temperature = loss.temperature or self._config.rollout.temperature
        self._policy.train()
        self._sums_M.zero_()
        self._tokens = torch.tensor(float(batch.tokens), device=self._policy.device)
        for samples, trains in ((batch.trained, True), (batch.metrics_only, False)):
            samples = [weighted for weighted in samples if 1 in weighted.sample.loss_mask]
            if not self._count_on_all_ranks(samples):  # a rank with none still lends its shards to the others
                continue
            masks = Masks(lambda: self._grammars)
            rows = rows_of(samples, masks)
            measured = self._measure(samples, rows, masks, loss, trains)
            with torch.set_grad_enabled(trains):
                self._run(rows, masks, partial(self._loss, loss, measured))
        self._metrics["train"].clear()
        torch.cuda.empty_cache()  # torch frees its cache only when it runs out itself, and the engine shares the card
        return self._sums_M.to("cpu", copy=True)

    def _count_on_all_ranks(self, samples: Sequence[TrainingSample]) -> int:
        count = torch.tensor(len(samples))
        return int(self._lockstep.ranks.add_up(count) if self._lockstep else count)

    @cached_property
    def _grammars(self) -> Grammars:
        codec = Codec(read_model_files(self._config.model.name), self._config.model.family)
        return Grammars(codec, self._policy.get_output_embeddings().out_features)

    @cached_property
    def _reference(self) -> Reference:
        return Reference(self._policy, self._config.model)

    def _measure(
        self, samples: Sequence[TrainingSample], rows: Sequence[Row], masks: Masks, loss: Loss, trains: bool
    ) -> _Measured:
        reference_N = log_ratio_N = excess_kl_N = None
        if loss.kl:
            with self._reference.in_place():
                reference_N = self._logprobs(rows, masks)
            if trains and loss.kl_in_reward and samples:
                excess_kl_N = Sequences(samples, rows).excess_kl(reference_N)
        if trains and loss.has_sequence_ratio:
            logprobs_N = self._logprobs(rows, masks)
            if samples:
                log_ratio_N = Sequences(samples, rows).log_ratios(logprobs_N, loss)
        return _Measured(reference_N, log_ratio_N, excess_kl_N)

    def _logprobs(self, rows: Sequence[Row], masks: Masks) -> torch.Tensor:
        return measure_logprobs(partial(self._run, rows, masks), rows, self._policy.device)

    def _run(self, rows: Sequence[Row], masks: Masks, token_loss: TokenLoss) -> None:
        run = run_tree if self.packed else run_padded
        run(self._policy, rows, masks, self._budget, self.temperature, token_loss, self._lockstep)

    def _loss(
        self, loss: Loss, measured: _Measured, targets: Targets, logprob_L: torch.Tensor, entropy_L: torch.Tensor
    ) -> torch.Tensor:
        """Compute TRL's loss on some tokens, and add them to the step's measures."""
        trainer_L = logprob_L.detach()
        # An imitated token has no sampler, so its importance ratio is 1.
        sampler_L = torch.where(targets.sampler_logprobs_L.isnan(), trainer_L, targets.sampler_logprobs_L)
        gap_L = (trainer_L - sampler_L).abs()
        sampler_L = sampler_L.maximum(trainer_L - MAX_DRIFT)
        # TRL takes a ratio from two log-probabilities. For a sequence's ratio, each token's are set that far apart.
        behind_L = sampler_L
        if measured.log_ratio_N is not None:
            behind_L = trainer_L - measured.log_ratio_N[targets.index_L].clamp(max=MAX_DRIFT)
        truncates = loss.tis_cap is not None
        advantage_L = targets.advantage_L
        if measured.excess_kl_N is not None:
            advantage_L = advantage_L - loss.kl * measured.excess_kl_N[targets.index_L]

        trl_loss = partial(self._trl_loss, targets.token_L, logprob_L, entropy_L)
        value = trl_loss(
            advantage_L=advantage_L * targets.weight_L,
            old_L=trainer_L if truncates else behind_L,
            tis_sampler_L=behind_L if truncates else None,
        )
        kl_L = torch.zeros_like(gap_L)
        if measured.reference_N is not None:
            reference_L = measured.reference_N[targets.index_L].minimum(trainer_L + MAX_DRIFT)
            kl_L = (reference_L - trainer_L).expm1() - (reference_L - trainer_L)
            if not loss.kl_in_reward:  # apart from the objective, since TRL weighs KL by each token's own ratio
                value = value + trl_loss(
                    advantage_L=torch.zeros_like(advantage_L),
                    old_L=trainer_L if truncates else sampler_L,
                    weight_L=targets.weight_L,
                    beta=loss.kl,
                    reference_L=reference_L,
                )

        is_bounded_by_token = truncates and loss.ratio == "sequence_mean"
        ratio_L = (trainer_L - (sampler_L if is_bounded_by_token else behind_L)).exp()
        clipped_L = is_clipped(loss, ratio_L, advantage_L)
        measures_ML = torch.stack([torch.ones_like(gap_L), entropy_L, gap_L, clipped_L, kl_L])
        self._sums_M += (measures_ML * targets.metric_weight_L).sum(1)
        return value

    def _trl_loss(
        self,
        token_L: torch.Tensor,
        logprob_L: torch.Tensor,
        entropy_L: torch.Tensor,
        *,
        advantage_L: torch.Tensor,
        old_L: torch.Tensor,
        tis_sampler_L: torch.Tensor | None = None,
        weight_L: torch.Tensor | None = None,
        beta: float = 0.0,
        reference_L: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """Call TRL's loss with the tokens as one row. `weight_L` is its mask, which must be all 1 under TIS."""
        mask_L = torch.ones_like(logprob_L) if weight_L is None else weight_L
        inputs_L = {
            "prompt_ids": token_L[:0],
            "prompt_mask": mask_L[:0],
            "completion_ids": token_L,
            "completion_mask": mask_L,
            "advantages": advantage_L,
            "old_per_token_logps": old_L,
            "sampling_per_token_logps": tis_sampler_L,
            "ref_per_token_logps": reference_L,
        }
        inputs = {name: value_L[None] for name, value_L in inputs_L.items() if value_L is not None}
        inputs["num_items_in_batch"] = self._tokens
        self.beta = beta
        self.use_vllm = tis_sampler_L is not None  # the loss reads it as the switch for TIS
        self._scored = logprob_L[None], entropy_L[None]
        value: torch.Tensor = self._compute_loss(self._policy, inputs)  # type: ignore[no-untyped-call]
        return value

    def _get_per_token_logps_and_entropies(self, *_: Any, **__: Any) -> tuple[torch.Tensor, torch.Tensor, None]:
        """Hand `_compute_loss` the values that are already computed, in place of a forward pass."""
        logprob_1L, entropy_1L = self._scored
        self._scored = ()
        return logprob_1L, entropy_1L, None
