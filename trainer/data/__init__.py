"""Where a step's episodes come from."""
