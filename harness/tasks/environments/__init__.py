"""What a task runs in: an image, an interpreter, a repository."""
