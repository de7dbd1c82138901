"""Read Harbor's task folders."""
