"""The cluster that lasts as long as one command."""
