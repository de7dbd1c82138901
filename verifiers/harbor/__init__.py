"""Run the tests of Harbor's tasks."""
