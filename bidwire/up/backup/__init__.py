"""Backups of the cluster of `bidwire up`: their file, taking one, and restoring one."""
