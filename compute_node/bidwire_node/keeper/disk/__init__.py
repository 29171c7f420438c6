"""The tasks' folders, their disk limits, and the guard against a full disk."""
