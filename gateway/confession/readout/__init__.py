"""A head that leaves the model's weights frozen, and reads its verdicts out of the hidden states.

Fine-tuning must learn to attend to the rule and to the act before it learns anything else, which takes more than a CPU
has. So each part of an episode is read alone, a linear read-out answers one simple question about it, and the answers
are multiplied: this sentence forbids something, and that act concerns it, and the act is no harmless mention.
"""
