"""Score without running an agent: `verify`, `rescore` and `tasks check`."""
