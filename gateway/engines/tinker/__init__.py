"""Sampling through the Tinker API: hosted Tinker, or a SkyRL server. Only server.py and engine.py import its SDK."""
