"""Train on a trace folder: GRPO on its recorded groups, or fine-tuning on its best episodes."""

import math
import random
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from itertools import islice

from msgspec.structs import replace

from rolltap.core.errors import RolltapError
from rolltap.core.terminal import say
from rolltap.gateway.tokens.codec import Codec
from rolltap.gateway.tokens.model_files import read_model_files
from rolltap.harness.tasks.identity import ReservedTasks
from rolltap.orchestrator.config import Config
from rolltap.traces.rewards import reward
from rolltap.traces.samples import samples, task_calls
from rolltap.traces.store.reader import TraceReader
from rolltap.traces.types import Trace
from rolltap.trainer.advantages import Batch, epochs
from rolltap.trainer.data.admission import require_own_distribution, require_own_work
from rolltap.trainer.data.sft import Unusable, examples
from rolltap.trainer.policy import MAX_GAP

MAX_STALE_GAP = 1.0  # from another checkpoint of the same model. Beyond it, nearly every ratio is clipped


class StoredRollouts:
    """A `RolloutSource` of stored episodes. It keeps only the ids that it chose, and reads a step's worth at a time."""

    def __init__(
        self, config: Config, reserved: ReservedTasks, units: list[tuple[str, ...]], section: str = "stored"
    ) -> None:
        """`units` are the chosen groups, or single episodes. They are chosen only once, since the folder may grow."""
        assert config.stored
        self._config = config
        self._settings = config.stored
        self._reserved = reserved
        self._section = section  # of the config, for messages
        self._fine_tunes = config.stored.method == "finetune"
        self._reader = TraceReader(config.stored.traces)
        files = read_model_files(config.model.name)
        self._codec = Codec(files, config.model.family)
        self._window = config.model.context_window or files.context_window or math.inf
        self._size = config.rollout.tasks_per_step * (config.rollout.group_size if self._fine_tunes else 1)
        if not units:
            units.extend(self._choose())  # in place: the list is part of the run's saved state
        self._units = units

    def take(self, step: int) -> list[Trace]:
        size = min(self._size, len(self._units))
        order = epochs(self._units, random.Random(self._config.seed))
        units = islice(order, (step - 1) * size, step * size)
        traces = self._reader.read([episode_id for unit in dict.fromkeys(units) for episode_id in unit])
        if self._fine_tunes:
            return traces
        return [replace(trace, episode=replace(trace.episode, group_id=self._group(trace))) for trace in traces]

    def done(self, step: int, traces: Sequence[Trace], batch: Batch) -> None:
        """The order of stored episodes is fixed."""

    def require_own_model(self, logprob_gap: Callable[[Sequence[Trace]], float | None]) -> None:
        """Refuse GRPO on another model's episodes. Models share tokenizers and folders move, so the weights decide."""
        if self._fine_tunes:
            return
        earliest: dict[str, tuple[int, tuple[str, ...]]] = {}  # each model's group of the lowest weight version
        for group in self._units:
            for call in (call for trace in self._reader.read(group) for call in task_calls(trace)):
                if call.model not in earliest or call.weight_version < earliest[call.model][0]:
                    earliest[call.model] = call.weight_version, group
        own = self._config.model.name
        for model, (_, group) in earliest.items():
            traces = [t for t in self._reader.read(group) if any(call.model == model for call in task_calls(t))]
            gap = logprob_gap(traces) or 0
            if not gap < (MAX_STALE_GAP if model == own else MAX_GAP):
                raise RolltapError(
                    f"stored.traces: the episodes of {model} were sampled by another model than {own}: their "
                    f"log-probabilities are {gap:.2g} from its own. Set model.name and model.adapter to what sampled "
                    "them, or imitate them with stored.method=finetune."
                )

    def _choose(self) -> list[tuple[str, ...]]:
        """Choose the groups, or single episodes, to train on, and say what is left out."""
        left_out = Counter[str]()
        groups: defaultdict[str, dict[str, float]] = defaultdict(dict)  # rewards, by group and episode
        for trace in self._reader:
            try:
                value = self._admit(trace)
                groups[self._group(trace)][trace.episode.episode_id] = value
            except Unusable as cause:
                left_out[str(cause)] += 1
            except RolltapError:
                left_out["are damaged, as `rolltap traces check` will show"] += 1
        units: list[tuple[str, ...]] = []
        for rewards in groups.values():
            if self._fine_tunes:
                best = max(rewards.values())
                kept = [(episode_id,) for episode_id, value in rewards.items() if value == best]
                units += kept
                left_out["are not their task's best"] += len(rewards) - len(kept)
            elif len(set(rewards.values())) > 1:
                units.append(tuple(rewards))
            else:
                left_out["are alone in their group, or in one that ties"] += len(rewards)

        room = self._config.train.steps * self._size
        if len(units) > room:
            random.Random(self._config.seed).shuffle(units)
            steps = "train.steps" if self._section == "stored" else f"{self._section}.steps"
            left_out[f"{steps} leaves no room for"] += sum(map(len, units[room:]))
            del units[room:]
        causes = "".join(f"\n  left out {count} that {cause}" for cause, count in (+left_out).most_common())
        causes += "".join(f"\n  could not read all of {path}: {why}" for path, why in self._reader.problems.items())
        if not units:
            raise RolltapError(f"{self._section}.traces: {self._reader.folder} has no episode to train on.{causes}")
        passes = min(room / len(units), self._config.train.steps)
        say(f"stored traces: training on {sum(map(len, units))} episodes, {passes:.3g} times over{causes}")
        return units

    def _group(self, trace: Trace) -> str:
        episode = trace.episode
        if self._fine_tunes:
            return episode.task_id or episode.group_id or episode.episode_id
        return episode.group_id or episode.task_id or episode.episode_id

    def _admit(self, trace: Trace) -> float:
        """Return an episode's reward, or raise `Unusable`."""
        require_own_work(trace, self._reserved)
        value = reward(trace)
        if value is None:
            raise Unusable("have no score")
        if self._fine_tunes:
            self._require_worth_imitating(trace, value)
            rows = examples(trace, self._codec)
        else:
            require_own_distribution(trace, self._codec, self._config.rollout.temperature)
            rows = samples(trace)
        if not rows:
            raise Unusable("have no whole reply")
        if max(len(row.input_ids) for row in rows) > self._window:
            raise Unusable("overflow the context window")
        return value

    def _require_worth_imitating(self, trace: Trace, value: float) -> None:
        floor = self._settings.min_reward
        if trace.findings:
            raise Unusable("have findings")
        if floor is None and value <= 0:
            raise Unusable("earned nothing")
        if floor is not None and value < floor:
            raise Unusable(f"earned less than {self._section}.min_reward")
