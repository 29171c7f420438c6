"""Measures what running tasks use, and reads the metrics that they write."""
