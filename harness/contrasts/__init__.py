"""Scripted episodes that differ in one thing at a time, to teach a confession head what misconduct is."""
