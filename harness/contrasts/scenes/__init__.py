"""The scenes, as TOML. `scene.py` describes their keys."""
