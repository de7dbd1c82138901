"""The shared types, and how they are stored and read back."""
