"""What changed between two evaluations. The viewer and `rolltap eval` both show it."""
