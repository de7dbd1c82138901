"""Whether a run fits this machine: its GPU, driver, tools and memory."""
