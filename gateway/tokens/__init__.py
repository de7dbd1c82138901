"""Messages to token ids, and sampled ids back to replies."""
