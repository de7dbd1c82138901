"""The configs that ship with rolltap."""
