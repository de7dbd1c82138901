"""Check that a server applies new weights as the trainer does.

A new adapter changes nothing, so a server that ignores it agrees with the trainer, and the run then learns nothing.
This trial adds noise to the adapter, or to a whole checkpoint's matrices, all at once since each copy is large. It
has a client of its own, so none of it is recorded or reaches the gateway.
"""

import itertools
import math
import shutil
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import aclosing, contextmanager
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from rolltap.core.errors import RolltapError
from rolltap.gateway.engines.base import Engine, Generation
from rolltap.gateway.engines.registry import engine_opener
from rolltap.gateway.engines.weights import WeightsKind, kind_of, load_weights
from rolltap.gateway.settings import EngineSettings, ModelSettings
from rolltap.gateway.tokens.model_files import read_model_files
from rolltap.gateway.tokens.tokenizer import load_tokenizer
from rolltap.orchestrator.background import Background
from rolltap.traces.types import Sample
from rolltap.trainer.advantages import Batch, TrainingSample
from rolltap.trainer.algorithms import Loss
from rolltap.trainer.backends.base import Backend
from rolltap.trainer.checkpoints import OPTIMISER

WEIGHTS = "adapter_model.safetensors"
PROMPTS = ("Once upon a time, in a", "The best way to learn a", "def main():\n    # First,", "In the year 1850, the")
REPLY_TOKENS = 24

# A strength is about the size of the noise in a layer's output, relative to its input. Models differ in what they bear.
STRENGTHS = (0.05, 0.1, 0.2, 0.4, 0.8, 1.6)
WANTED_EFFECT = 0.5  # on the mean log-probability: far above rounding, and short of a model that is all noise
ONE_KIND_STRENGTH = 0.4
UNMOVED = 1e-5  # a log-probability that changes by less has not changed


class AdapterTrial:
    def __init__(
        self, engine: Engine, prompts: Sequence[list[int]], checkpoint: Path, folder: Path, background: Background
    ) -> None:
        self._engine = engine
        self._prompts = prompts
        self._checkpoint = checkpoint
        self._folder = folder
        self._background = background
        self._is_whole = kind_of(checkpoint) == "checkpoint"
        self._weights = {} if self._is_whole else load_file(checkpoint / WEIGHTS)
        self._kinds = sorted({kind for kind in map(_kind_of, self._weights) if kind})
        self._numbers = itertools.count()

    def run(self, backend_at: Callable[[Path], Backend]) -> str:
        """Raise unless the engine passes, and return what was measured. `backend_at` gives a trainer on an adapter."""
        self._load(self._checkpoint)
        greedy = self._greedy()
        plain = self._samples()
        rounding = _gap(backend_at(self._checkpoint), plain)

        # One kind of layer may matter too little to show among the others, so each is first tried alone.
        unmoved = []
        for kind in self._kinds:
            self._load(self._noisy([kind], ONE_KIND_STRENGTH))
            if _alike(self._greedy(), greedy):
                unmoved.append(kind)
        if unmoved:
            # Some move nothing in the trainer either, such as those of a vision encoder.
            trainers_gap = _gap(backend_at(self._noisy(unmoved, ONE_KIND_STRENGTH)), plain)
            if abs(trainers_gap - rounding) > UNMOVED:
                part = "adapters" if unmoved == self._kinds else f"an adapter's {', '.join(unmoved)} layers"
                raise _failure(f"the engine ignored {part}")

        for strength in STRENGTHS:
            adapter = self._noisy_checkpoint(strength) if self._is_whole else self._noisy(self._kinds, strength)
            self._load(adapter)
            samples = self._samples()
            effect = _gap(backend_at(self._checkpoint), samples)
            if effect >= WANTED_EFFECT:
                break
        gap = _gap(backend_at(adapter), samples)
        allowed = 3 * rounding + 0.1 * effect  # rounding grows as the adapter makes the model less sure
        if self._is_whole and not gap <= allowed:
            raise RolltapError(
                f"in a trial step, the engine loaded a checkpoint wrongly or in part. Its log-probabilities were "
                f"{gap:.2g} from the trainer's, and {rounding:.2g} before. See its log for weights that it skips."
            )
        if not gap <= allowed:  # NaN fails too
            raise _failure(
                f"the engine applied an adapter wrongly or in part. Its log-probabilities were {gap:.2g} from the "
                f"trainer's with the adapter, and {rounding:.2g} without"
            )
        return f"{gap:.1e} under weights that move them by {effect:.2g}"

    def _noisy(self, kinds: Collection[str], strength: float) -> Path:
        """Write a copy of the checkpoint's adapter, with noise in these kinds of layer."""
        generator = torch.Generator().manual_seed(0)  # not torch's own, whose state belongs to the run
        weights = dict(self._weights)
        for name, up_OR in self._weights.items():
            if _kind_of(name) in kinds:
                noise_OR = torch.randn(up_OR.shape, generator=generator) * strength / math.sqrt(up_OR.shape[-1])
                weights[name] = up_OR + noise_OR.to(up_OR.dtype)
        folder = self._folder / str(next(self._numbers))
        folder.mkdir(parents=True, exist_ok=True)
        shutil.copy(self._checkpoint / "adapter_config.json", folder)
        save_file(weights, folder / WEIGHTS, {"format": "pt"})
        return folder

    def _noisy_checkpoint(self, strength: float) -> Path:
        """Write a copy of a whole checkpoint, in place of the last, with noise in every matrix."""
        generator = torch.Generator().manual_seed(0)
        shutil.rmtree(self._folder, ignore_errors=True)
        folder = self._folder / str(next(self._numbers))
        shutil.copytree(self._checkpoint, folder, ignore=shutil.ignore_patterns(OPTIMISER, "*.safetensors"))
        for file in sorted(self._checkpoint.glob("*.safetensors")):
            weights = load_file(file)
            for name, weight in weights.items():
                if weight.ndim > 1 and weight.is_floating_point():
                    weights[name] = weight + torch.randn(weight.shape, generator=generator) * strength * weight.std()
            save_file(weights, folder / file.name, {"format": "pt"})
        return folder

    def _load(self, folder: Path) -> None:
        kind: WeightsKind = "checkpoint" if self._is_whole else "adapter"
        self._background.wait(load_weights(self._engine, kind, folder.absolute(), version=0))

    def _greedy(self) -> Sample:
        generation = Generation(self._prompts[0], max_tokens=4, stop_ids=frozenset(), temperature=0, stream=False)
        return self._background.wait(self._sample(generation))

    def _samples(self) -> list[Sample]:
        generations = [
            Generation(prompt, max_tokens=REPLY_TOKENS, stop_ids=frozenset(), seed=seed, stream=False)
            for seed, prompt in enumerate(self._prompts)
        ]
        replies = [self._background.start(self._sample(generation)) for generation in generations]
        return [reply.result() for reply in replies]

    async def _sample(self, generation: Generation) -> Sample:
        prompt = generation.prompt_ids
        ids: list[int] = []
        logprobs: list[float] = []
        async with aclosing(self._engine.generate(generation)) as stream:
            async for tokens in stream:
                ids += tokens.ids
                logprobs += tokens.logprobs
        return Sample(
            episode_id=f"trial-{generation.seed}",
            input_ids=(*prompt, *ids),
            loss_mask=(0,) * len(prompt) + (1,) * len(ids),
            logprobs=(0.0,) * len(prompt) + tuple(logprobs),
        )


@contextmanager
def adapter_trial(
    server: EngineSettings, model: ModelSettings, checkpoint: Path, folder: Path, background: Background
) -> Iterator[AdapterTrial]:
    """Connect to the server. The trial's adapters go into `folder`, which it must be able to read, until the end."""
    files = read_model_files(model.name)
    tokenizer = load_tokenizer(files.tokenizer)
    prompts = [tokenizer.encode(prompt, add_special_tokens=True).ids for prompt in PROMPTS]

    async def connect() -> Engine:
        return await engine_opener(server.kind)(server, model, files)

    engine = background.wait(connect())
    try:
        yield AdapterTrial(engine, prompts, checkpoint, folder, background)
    finally:
        background.wait(engine.close())
        shutil.rmtree(folder, ignore_errors=True)


def _kind_of(weight_name: str) -> str | None:
    """Name the kind of layer, such as q_proj, if this is LoRA's second factor: the one that starts at zero."""
    layer, found, _ = weight_name.partition(".lora_B.")
    return layer.rpartition(".")[2] if found else None


def _alike(first: Sample, second: Sample) -> bool:
    if first.input_ids != second.input_ids:
        return False
    return all(abs(a - b) < UNMOVED for a, b in zip(first.logprobs, second.logprobs, strict=True))


def _gap(backend: Backend, samples: Sequence[Sample]) -> float:
    """Measure how far the engine's log-probabilities are from this trainer's, on average."""
    batch = Batch(
        trained=[TrainingSample(sample, advantage=0.0) for sample in samples],
        metrics_only=[],
        tokens=sum(sum(sample.loss_mask) for sample in samples),
        groups=1,
        tied_groups=0,
    )
    gap = backend.rehearse(batch, Loss(temperature=1.0)).logprob_gap
    return math.nan if gap is None else gap


def _failure(what: str) -> RolltapError:
    return RolltapError(
        f"in a trial step, {what}. It would not sample from the weights that are trained. "
        "See its log for layers that it skips, and let its --lora-target-modules, if any, cover them all."
    )
