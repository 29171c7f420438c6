"""The bid stream."""
