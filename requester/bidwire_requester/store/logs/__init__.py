"""The tasks' output."""
