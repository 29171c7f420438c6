"""Runs Python functions on workers, each of which is an ordinary job."""
