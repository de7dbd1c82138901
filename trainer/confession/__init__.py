"""The confession head: its episodes, its training and its measures."""
