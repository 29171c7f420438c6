"""Builds the Python environments of jobs with requirements, and keeps them for the next."""
