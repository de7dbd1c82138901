"""The small models behind memory: an embedder, classifiers and judges."""
