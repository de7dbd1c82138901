"""Engines that run in other processes."""
