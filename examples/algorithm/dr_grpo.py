"""Dr. GRPO (Liu et al., 2025), as a user's own algorithm:

    rolltap train smoke train.algorithm=examples/algorithm/dr_grpo.py:DrGRPO

It removes two of GRPO's normalisations: by the spread of a group's rewards, and by the length of the replies.
`train.algorithm = "dr_grpo"` names the shipped one.
"""

from dataclasses import replace
from statistics import fmean

import rolltap


class DrGRPO(rolltap.GRPO):
    def advantages(self, rewards):
        if len(set(rewards)) == 1:
            return [0.0] * len(rewards)  # exactly, so that the group counts as a tie
        mean = fmean(rewards)
        return [reward - mean for reward in rewards]

    def batch(self, traces):
        """The loss is divided by `tokens`. Here that is a constant, whatever was sampled."""
        return replace(super().batch(traces), tokens=len(traces) * self.config.rollout.max_tokens)
