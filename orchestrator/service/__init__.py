"""The rollout service, which runs and scores episodes for another trainer."""
