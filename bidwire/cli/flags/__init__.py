"""The flags that several commands share."""

from collections.abc import Callable
from functools import reduce
from typing import Any

Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]


def combined(*flags: Decorator) -> Decorator:
    """One decorator that adds these flags, which `--help` lists in this order."""
    return lambda command: reduce(lambda inner, flag: flag(inner), reversed(flags), command)
