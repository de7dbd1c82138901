"""Test suites that load the policy's code: pytest, any command, and Harbor's script."""
