"""Score what an agent left."""
