"""Memory at the gateway."""
