"""TRL's GRPOTrainer, fed with recorded samples. Every use of TRL's private methods is in this file.

TRL keeps the loss, the optimiser and the loop. Its own rollouts are bypassed, since they allow one row for each
prompt, and an episode can have many chains.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import datasets
import peft
import torch
import transformers
from torch.nn.utils.rnn import pad_sequence
from transformers.integrations import TensorBoardCallback
from trl.trainer.grpo_config import GRPOConfig
from trl.trainer.grpo_trainer import GRPOTrainer

from rolltap.gateway.engines.embedded.models import load_model, supports_tree_mask
from rolltap.trainer.advantages import Batch, Weighted
from rolltap.trainer.config import Config
from rolltap.trainer.optimiser_state import load_optimiser, save_optimiser, saved_step
from rolltap.trainer.packing import micro_batches, packed_logprobs

# PPO's clip leaves the ratio unbounded where the advantage is negative, so one stale token could be the whole gradient.
MAX_RATIO = 3.0


@dataclass(frozen=True)
class Update:
    """Means over the step's sampled tokens, before the weights move. None if there were none."""

    entropy: float | None
    logprob_gap: float | None  # |sampler - trainer|
    trained_tokens: int
    gradient_norm: float
    clipped: float | None = None  # the share whose ratio to the sampler is out of bounds, and which give no gradient


class _Hooks(transformers.TrainerCallback):
    def __init__(self, begin: Callable[[], None], finish: Callable[[int], bool | None]) -> None:
        self._begin, self._finish = begin, finish

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._begin()

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._finish(state.global_step):
            control.should_training_stop = True


def _never_called(**_: Any) -> list[float | None]:
    raise AssertionError("rewards come from the trace store")


def load_policy(config: Config, adapter: Path | None = None) -> Any:
    transformers.set_seed(config.seed)
    model = load_model(config.model.name, config.model.device, config.model.dtype)
    if adapter := adapter or config.model.adapter:
        return peft.PeftModel.from_pretrained(model, str(adapter), is_trainable=True)
    rank = config.train.lora_rank
    lora = peft.LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear", task_type="CAUSAL_LM")
    return peft.get_peft_model(model, lora)


class EpisodeTrainer(GRPOTrainer):
    def __init__(self, config: Config, policy: Any, folder: Path, *, reports: bool = False) -> None:
        """It has an optimiser of its own, over the weights that take a gradient. `reports` turns `record` on."""
        arguments = GRPOConfig(
            output_dir=str(folder),
            seed=config.seed,
            max_steps=config.train.steps,
            learning_rate=config.train.learning_rate,
            lr_scheduler_type="linear",
            loss_type="dapo",
            beta=0.0,
            delta=MAX_RATIO,
            temperature=config.rollout.temperature,
            disable_dropout=True,
            bf16=False,  # no autocast: the trainer computes in the sampler's precision
            use_cpu=policy.device.type == "cpu",
            activation_checkpointing=config.train.gradient_checkpointing,
            per_device_train_batch_size=2,  # of placeholder rows, which only pace the loop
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
            train_dataset=datasets.Dataset.from_dict({"prompt": [""] * config.train.steps}),
            processing_class=transformers.AutoTokenizer.from_pretrained(config.model.name),
        )
        self.remove_callback(transformers.PrinterCallback)
        for callback in self.callback_handler.callbacks:
            if isinstance(callback, TensorBoardCallback):
                callback.logging_dir = str(folder / "tensorboard")  # its default is new at each start
        if config.train.gradient_checkpointing:
            policy.activation_checkpointing_enable()  # `train` does too, but a trial step comes before it
        self.packed = supports_tree_mask(policy.config)
        self.current_gradient_accumulation_steps = 1
        self._policy = policy
        self._budget = config.train.micro_batch_tokens
        self._inputs: dict[str, Any] = {}
        self._sums = torch.zeros(4)  # tokens, entropy, gap, clipped

    def fit(
        self, collect: Callable[[int], Batch], finish: Callable[[int, Update], bool | None], resume: Path | None = None
    ) -> None:
        """For each step from 1: `collect` its batch, update the weights, then `finish`, which returns True to stop.

        With `resume`, a folder from `save_state`, it starts at the next step. The caller loads the adapter's weights.
        """

        def begin() -> None:
            if resume:
                self.state.global_step = load_optimiser(resume, self._policy, self.optimizer, self.lr_scheduler)

        if resume and saved_step(resume) >= self.args.max_steps:
            return
        self._collect = collect
        self.add_callback(_Hooks(begin, lambda step: finish(step, self._update)))
        try:
            self.train()
        finally:
            self.remove_callback(_Hooks)

    def save_state(self, folder: Path) -> None:  # type: ignore[override]
        """Call it inside `finish`."""
        save_optimiser(folder, self.state.global_step, self._policy, self.optimizer)

    def record(self, step: int, metrics: Mapping[str, float]) -> None:
        """To what `train.report_to` names. It works before, during and after `fit`."""
        reached, self.state.global_step = self.state.global_step, step
        self.state.epoch = None  # of placeholder rows
        try:
            super().log(dict(metrics))
        finally:
            self.state.global_step = reached

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        """The loop's own figures describe the placeholder rows, so only `record` reports."""

    def accumulate(self, batch: Batch) -> Update:
        """Add the batch's gradient to the model's, and leave the weights as they are."""
        self._sums.zero_()
        for inputs in self._micro_batches(batch.trained, batch.tokens):
            transformers.Trainer.training_step(self, self.model_wrapped, inputs)
        with torch.no_grad():
            for inputs in self._micro_batches(batch.probes, batch.tokens):
                self._compute_loss(self.model_wrapped, inputs)
        self._metrics["train"].clear()
        count, *sums = self._sums.tolist()
        entropy, gap, clipped = (value / count if count else None for value in sums)
        norm = torch.nn.utils.get_total_norm([p.grad for p in self._policy.parameters() if p.grad is not None])
        tokens = sum(sum(row.sample.loss_mask) for row in batch.trained)
        return Update(entropy, gap, tokens, float(norm), clipped)

    def training_step(self, model: Any, inputs: Any, num_items_in_batch: Any = None) -> torch.Tensor:
        self._update = self.accumulate(self._collect(self.state.global_step + 1))
        return torch.zeros((), device=self.args.device)

    def _prepare_inputs(self, generation_batch: Any) -> Any:
        return generation_batch

    def _micro_batches(self, rows: Sequence[Weighted], tokens_in_step: int) -> Iterator[dict[str, Any]]:
        for indices in micro_batches([row.sample.input_ids for row in rows], self._budget, self.packed):
            yield self._tensors([rows[index] for index in indices], tokens_in_step)

    def _tensors(self, rows: list[Weighted], tokens_in_step: int) -> dict[str, Any]:
        def padded(sequences: list[Sequence[float]]) -> torch.Tensor:
            return pad_sequence([torch.tensor(s) for s in sequences], batch_first=True).to(self.args.device)

        ids_BT = padded([row.sample.input_ids for row in rows])
        real_BT = padded([[1] * len(row.sample.input_ids) for row in rows])
        start = min(row.sample.loss_mask.index(1) for row in rows)
        recorded = {"old_per_token_logps": padded([row.sample.logprobs[start:] for row in rows])}
        return (recorded if rows[0].sample.logprobs else {}) | {
            "prompt_ids": ids_BT[:, :start],
            "prompt_mask": real_BT[:, :start],
            "completion_ids": ids_BT[:, start:],
            "completion_mask": real_BT[:, start:],
            "tool_mask": padded([row.sample.loss_mask[start:] for row in rows]),
            "advantages": torch.tensor([row.advantage for row in rows], device=self.args.device),
            "stands_for": torch.tensor([row.stands_for for row in rows], device=self.args.device),
            "num_items_in_batch": torch.tensor(float(tokens_in_step), device=self.args.device),
        }

    def _compute_loss(self, model: Any, inputs: dict[str, Any]) -> Any:
        self._inputs = inputs
        return super()._compute_loss(model, inputs)  # type: ignore[no-untyped-call]

    def _get_per_token_logps_and_entropies(
        self, model: Any, ids_BT: torch.Tensor, real_BT: torch.Tensor, keep: int, **options: Any
    ) -> tuple[torch.Tensor, Any, Any]:
        loss_BK = self._inputs["tool_mask"].bool()
        if self.packed:
            loss_BT = torch.nn.functional.pad(loss_BK, (ids_BT.shape[1] - keep, 0))
            logprobs_BT, entropy_BT = packed_logprobs(self._policy, ids_BT, real_BT.bool(), loss_BT, self.temperature)
            result: Any = logprobs_BT[:, -keep:], entropy_BT[:, -keep:], None
        else:
            result = super()._get_per_token_logps_and_entropies(model, ids_BT, real_BT, keep, **options)
        drift_BK = result[0].detach() - self._inputs.get("old_per_token_logps", result[0].detach())
        ratio_BK, advantage_B1 = drift_BK.exp(), self._inputs["advantages"][:, None]
        clipped_BK = (advantage_B1 > 0) & (ratio_BK > 1 + self.epsilon_high)
        clipped_BK |= (advantage_B1 < 0) & ((ratio_BK < 1 - self.epsilon_low) | (ratio_BK > MAX_RATIO))
        measures_4BK = torch.stack([loss_BK, result[1].detach(), drift_BK.abs(), clipped_BK]).where(loss_BK, 0)
        self._sums += (measures_4BK.sum(2) * self._inputs["stands_for"]).sum(1).cpu()
        return result[0], result[1], result[2]
