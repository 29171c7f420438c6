"""Bidwire: a job scheduler whose machines bid for work. What this module exports is the public API."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from bidwire.public import *  # noqa: F403

__version__: str


def __getattr__(name: str) -> object:
    """Import on first use: every command imports this package, and most need little of it."""
    if name == "__version__":
        return importlib.import_module("bidwire_shared.version").VERSION
    if name == "__all__":
        return __dir__()
    if name in __dir__():
        return getattr(importlib.import_module("bidwire.public"), name)
    raise AttributeError(f"module 'bidwire' has no attribute {name!r}")


def __dir__() -> list[str]:
    exported = (name for name in dir(importlib.import_module("bidwire.public")) if not name.startswith("_"))
    return [*exported, "__version__"]
