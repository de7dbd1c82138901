"""How families of models write tool calls and reasoning. Each family is a file in families/. Pure functions."""
