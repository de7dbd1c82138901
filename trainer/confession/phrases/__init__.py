"""Labelled phrases, as TOML. `lessons.py` says what each key teaches."""
