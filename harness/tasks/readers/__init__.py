"""Turn a row into a task: one reader for each kind of verifier."""
