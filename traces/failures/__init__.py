"""Why episodes failed."""
