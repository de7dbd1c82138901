"""Improve the model from scored episodes."""
