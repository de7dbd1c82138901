"""The SFT warm-up: imitate stored episodes before RL, so that a small model earns some reward to learn from."""

import math

from rolltap.core.errors import RolltapError
from rolltap.core.progress import progress
from rolltap.orchestrator.config import StoredSettings
from rolltap.orchestrator.run import Run
from rolltap.trainer.algorithms import Imitation
from rolltap.trainer.checkpoints import Checkpoints
from rolltap.trainer.data.offline import StoredRollouts
from rolltap.trainer.policy import Policy


class WarmUp:
    """A crash before RL's first step repeats it on the same episodes, which gives the same weights."""

    def __init__(self, run: Run, checkpoints: Checkpoints) -> None:
        config, sft = run.config, run.config.sft
        assert sft
        self._run = run
        self._checkpoints = checkpoints
        schedule = {"steps": sft.steps, "learning_rate": sft.learning_rate, "report_to": ()}
        stored = StoredSettings(traces=sft.traces, method="finetune", min_reward=sft.min_reward)
        train = config.train.model_copy(update=schedule)
        self._config = config.model_copy(update={"train": train, "stored": stored})
        self._rollouts = StoredRollouts(self._config, run.reserved, checkpoints.state.sft, section="sft")

    def train(self, policy: Policy) -> None:
        """Run the SFT steps. The result is published as the checkpoint of step 0, and gets a new optimiser."""
        algorithm = Imitation(self._config)
        steps = self._config.train.steps
        policy.reopen(self._config, checkpoint=None)
        with progress("SFT step", steps) as tracker:
            for step in range(1, steps + 1):
                batch = algorithm.batch(self._rollouts.take(step))
                update = policy.backend.step(batch, algorithm.loss)
                if not math.isfinite(update.gradient_norm):
                    raise RolltapError(f"the gradient of SFT step {step} is not finite. Lower sft.learning_rate.")
                tracker.advance(f"{update.trained_tokens} tokens")
        policy.save(0)
        policy.reopen(self._run.config, self._checkpoints.checkpoint(0))
        policy.publish(0)  # last, since reopening ends what a remote backend has published
