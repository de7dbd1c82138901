"""GRPO, with advantages divided by the group's mean reward in place of its spread. It is for rewards of 0 or 1.

That follows the gradient of the logarithm of each task's success rate, so a rare success counts for more. Under plain
GRPO this small model soon stops trying the topics that it finds hard, and then their groups all tie at 0.
"""

from statistics import fmean

import rolltap


class HardTasksFirst(rolltap.GRPO):
    def advantages(self, rewards):
        success = fmean(rewards)
        return [(reward - success) / success if success else 0.0 for reward in rewards]
