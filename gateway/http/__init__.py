"""The gateway's HTTP routes, keys and limits."""
