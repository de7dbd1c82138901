"""On-policy distillation: a teacher model scores the tokens that the policy sampled.

A token's advantage is the teacher's log-probability less the sampler's, which follows the gradient of the reverse KL
at that token. Both are taken at the run's temperature, and under the reply's grammar if it had one.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from numpy.typing import NDArray

from rolltap.core.errors import RolltapError
from rolltap.gateway.engines.embedded.masks import Grammars
from rolltap.gateway.engines.embedded.models import load_model, supports_tree_mask
from rolltap.gateway.tokens.codec import Codec
from rolltap.gateway.tokens.model_files import read_model_files
from rolltap.gateway.tokens.tokenizer import load_tokenizer
from rolltap.orchestrator.config import Config
from rolltap.traces.rewards import reward
from rolltap.traces.samples import samples
from rolltap.traces.types import Trace
from rolltap.trainer.advantages import Batch, TrainingSample, group_of
from rolltap.trainer.algorithms import Algorithm, Loss
from rolltap.trainer.packing.forward_backward import measure_logprobs, run_padded, run_tree
from rolltap.trainer.packing.targets import Masks, rows_of


class Teacher:
    def __init__(self, config: Config) -> None:
        assert config.teacher
        self.settings = config.teacher
        self._config = config
        codec = Codec(read_model_files(config.model.name), config.model.family)
        _require_same_tokens(config, codec)
        model = config.teacher.beside(config.model)
        self._model = load_model(model.name, model.device, model.dtype)
        self._grammars = Grammars(codec, self._model.get_output_embeddings().out_features)

    def logprobs(self, batch: Sequence[TrainingSample]) -> list[NDArray[np.float32]]:
        """Give each sample's log-probabilities, for its tokens that carry loss. Each must have some."""
        masks = Masks(lambda: self._grammars)
        rows = rows_of(batch, masks)
        run = run_tree if supports_tree_mask(self._model.config) else run_padded
        budget = self._config.train.micro_batch_tokens
        forward = partial(run, self._model, rows, masks, budget, self._config.rollout.temperature)
        logprobs_N = measure_logprobs(forward, rows, self._model.device)
        lengths = [len(row.position_L) for row in rows]
        return [logprobs_L.numpy() for logprobs_L in logprobs_N.cpu().split(lengths)]


@dataclass(frozen=True)
class Distilled:
    """An algorithm, with a teacher's term added to each token's advantage. Tied and unscored episodes train too."""

    algorithm: Algorithm
    teacher: Teacher

    @property
    def loss(self) -> Loss:
        return self.algorithm.loss

    def batch(self, traces: Sequence[Trace]) -> Batch:
        batch = self.algorithm.batch(traces)
        rows = batch.trained + batch.tied
        tokens = batch.tokens
        for trace in traces:
            if reward(trace) is None and trace.episode.status != "error":
                unscored = samples(trace)
                rows += [TrainingSample(sample, advantage=0.0, group=group_of(trace)) for sample in unscored]
                tokens += sum(sum(sample.loss_mask) for sample in unscored)
        rows = [row for row in rows if 1 in row.sample.loss_mask]
        if not rows:
            return batch

        gaps = []
        for row, teacher_L in zip(rows, self.teacher.logprobs(rows), strict=True):
            gaps.append(teacher_L - np.array(row.sample.logprobs)[np.flatnonzero(row.sample.loss_mask)])
        trained = [self._taught(row, gap_L) for row, gap_L in zip(rows, gaps, strict=True)]
        metrics = {**batch.metrics, "teacher_kl": -float(np.concatenate(gaps).mean())}
        return replace(batch, trained=trained, tied=[], metrics_only=[], tokens=tokens, metrics=metrics)

    def _taught(self, row: TrainingSample, gap_L: NDArray[np.float64]) -> TrainingSample:
        settings = self.teacher.settings
        advantage_T = np.zeros(len(row.sample.input_ids))
        if row.token_advantages:
            advantage_T += settings.reward_weight * np.array(row.token_advantages)
        advantage_T[np.flatnonzero(row.sample.loss_mask)] += settings.weight * gap_L
        advantage = settings.reward_weight * row.advantage
        return replace(row, advantage=advantage, token_advantages=tuple(advantage_T.tolist()))


def with_teacher(algorithm: Algorithm, config: Config) -> Algorithm:
    """Load the config's teacher, if it has one."""
    return Distilled(algorithm, Teacher(config)) if config.teacher else algorithm


def _require_same_tokens(config: Config, codec: Codec) -> None:
    """Check that the teacher reads each of the policy's ids as the policy does, and has room for its episodes."""
    assert config.teacher
    name = config.teacher.name
    files = read_model_files(name)
    known = load_tokenizer(files.tokenizer).get_vocab()
    for token, token_id in codec.tokenizer.get_vocab().items():
        if known.get(token) != token_id:
            raise RolltapError(
                f"teacher.name: {name} has another tokenizer than {config.model.name}, in which {token!r} is id "
                f"{token_id}. A teacher scores the policy's own ids, so choose one of the same family."
            )
    window = config.model.context_window or read_model_files(config.model.name).context_window
    if window and files.context_window and files.context_window < window:
        raise RolltapError(
            f"teacher.name: {name} reads {files.context_window} tokens, and the policy {window}. "
            "Lower model.context_window to that."
        )
