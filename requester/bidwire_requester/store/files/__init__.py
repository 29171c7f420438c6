"""Uploads and results."""
