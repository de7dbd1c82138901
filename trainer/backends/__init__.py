"""What computes a training step: the interface, and TRL on a LoRA adapter."""
