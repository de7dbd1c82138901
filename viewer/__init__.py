"""The local page over traces and runs."""
