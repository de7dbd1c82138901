"""Turn a namespace's events into linked records."""
