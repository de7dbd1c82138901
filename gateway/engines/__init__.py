"""Samplers that take and return token ids."""
