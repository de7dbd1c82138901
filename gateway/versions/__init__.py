"""Serve the versions that `rolltap learn` has passed, each episode by one of them."""
