"""Proofs, checked by Lean 4."""
