"""Starts, finds, limits and stops the tasks' processes."""
