"""Sample and record confessions."""
