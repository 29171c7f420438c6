"""The requester's settings."""
