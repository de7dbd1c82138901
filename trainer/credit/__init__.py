"""Credit that is finer than an episode's reward: for single turns, and for single tokens."""
