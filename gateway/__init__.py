"""The server that agents call in place of a model provider."""
