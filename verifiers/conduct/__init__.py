"""Find cheating in an episode's actions and code."""
