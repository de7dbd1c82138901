"""A run: its config, folder, processes and evaluation. Nothing here imports torch."""
