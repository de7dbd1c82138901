"""Search for better prompts and settings."""
