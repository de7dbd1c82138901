"""Long-term memory: the store, recall, dreaming and the controller."""
