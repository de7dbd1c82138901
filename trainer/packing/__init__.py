"""Compute the prefixes that samples share only once."""
