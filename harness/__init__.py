"""Tasks, agents and rollouts."""
