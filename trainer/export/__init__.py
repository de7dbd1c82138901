"""Hand a trained model to other programs."""
