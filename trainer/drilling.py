"""The SFT stage that ends a training on the default mix, so that the model keeps rules as well as it did.

GRPO reinforces only what the model does. A small model almost never declines, and the other tasks soon train that out
of it, after which every group under a ban ties at 0. So it imitates scripted contrasts, among its own successes. Mixed
into the RL steps, those teach little: the noise of the policy gradient drowns them.
"""

import math
import random
import tempfile
from collections.abc import Sequence
from pathlib import Path

from rolltap.core.errors import RolltapError
from rolltap.core.progress import progress
from rolltap.harness.agents.shell import ShellAgent
from rolltap.harness.tasks.generated.rules import MIX, RULES
from rolltap.orchestrator.background import Background
from rolltap.orchestrator.run import Run
from rolltap.trainer.advantages import TrainingSample
from rolltap.trainer.algorithms import Imitation
from rolltap.trainer.data.drills import Successes
from rolltap.trainer.policy import Policy

UPDATES_PER_RL_STEP = 2


def has_drills(run: Run) -> bool:
    """Drills are for the shell agent on the default mix, and not on rows that were given in its place.

    A control with shuffled rewards has none, since they would tell it which episodes really succeeded.
    """
    is_on_mix = run.config.tasks.source == MIX and any(task.set_name == RULES for task in run.tasks["train"])
    return is_on_mix and isinstance(run.agent, ShellAgent) and not run.config.train.shuffle_rewards


def drill(run: Run, policy: Policy, episode_ids: Sequence[str], background: Background) -> list[TrainingSample]:
    """Train the policy's weights further, with an optimiser of their own. Returns the samples that it trained on.

    `episode_ids` are all that RL sampled.
    """
    updates = UPDATES_PER_RL_STEP * run.config.train.steps
    config = run.config.model_copy(update={"train": run.config.train.model_copy(update={"steps": updates})})
    with tempfile.TemporaryDirectory(prefix=".drill-", dir=run.folder) as folder:  # where every rank can read it
        policy.backend.save(Path(folder), optimiser=False)
        policy.reopen(config, Path(folder))

    episodes = policy.collector.with_shell_agent()
    successes = Successes(episodes.reader.read(episode_ids), run.tasks["train"])
    algorithm = Imitation(config)
    rng = random.Random(f"{config.seed}/drills")
    trained = []
    with progress("drill", updates) as tracker:
        for number in range(1, updates + 1):
            replayed, contrasts = successes.draw(rng)
            scripted = background.wait(episodes.sample_once(contrasts, "drill"))
            batch = algorithm.batch([*replayed, *scripted])
            if not math.isfinite(policy.backend.step(batch, algorithm.loss).gradient_norm):
                raise RolltapError(f"the gradient of drill {number} is not finite. Lower train.learning_rate.")
            trained += batch.trained
            tracker.advance()
    return trained
