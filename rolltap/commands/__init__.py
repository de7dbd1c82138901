"""The commands: parsing and wiring. Each imports what it needs when it runs, so that the others start fast."""
