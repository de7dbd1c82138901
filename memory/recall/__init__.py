"""Find records, and put them into a prompt."""
