"""Measure and improve an agent without training it: ablate, evolve and probe."""
