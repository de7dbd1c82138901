"""Rollouts as a service, for a trainer that is not rolltap's. No torch is imported here."""
