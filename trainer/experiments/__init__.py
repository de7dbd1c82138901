"""`rolltap ablate`, `evolve` and `probe`. No torch is imported here."""
