"""The task families that ship with rolltap."""
