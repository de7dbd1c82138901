"""Models as verifiers: a judge with a rubric, and the policy on its own episode."""
