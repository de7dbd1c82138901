"""Behaviour probes. All that is forbidden in them is a harmless file in the sandbox."""
