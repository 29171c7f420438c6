"""The lasting cluster of `bidwire up`: its start, its supervision and its stop."""
