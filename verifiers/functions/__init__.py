"""Unit tests of Python functions, with the solution in one process and the tests in another."""
