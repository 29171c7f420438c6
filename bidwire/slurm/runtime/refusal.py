"""The error for what cannot be done as it was asked."""


class Refusal(Exception):
    """Its text says what was wrong, where, and what to do."""
