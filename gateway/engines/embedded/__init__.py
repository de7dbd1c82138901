"""The engine that runs inside the gateway, on transformers."""
