"""From a request to a prompt, and from a prompt to a reply."""
