"""What an agent that is a Python command gets: its project's files, and preloaded libraries."""
