"""The jobs that wait, and their order."""
