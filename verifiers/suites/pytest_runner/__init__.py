"""The guarded pytest that runs inside a sandbox."""
