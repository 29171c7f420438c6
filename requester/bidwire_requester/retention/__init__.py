"""Decides which ended jobs and stored files go. Nothing here does I/O."""
