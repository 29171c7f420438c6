"""Reads the small private files under BIDWIRE_HOME."""

from pathlib import Path
from typing import TypeVar

import msgspec

from bidwire_shared.errors import ClusterError
from bidwire_shared.wire import MALFORMED


class Versioned(msgspec.Struct, frozen=True):
    """A format that is stored as JSON."""

    version: int


Stored = TypeVar("Stored", bound=Versioned)


def read_stored(path: Path, kind: type[Stored], newest: int, if_damaged: str) -> Stored | None:
    """None if there is no such file. `if_damaged` tells the user what to do."""
    try:
        data = path.read_bytes()
        if msgspec.json.decode(data, type=Versioned).version > newest:
            raise ClusterError(f"{path} was written by a newer Bidwire: upgrade this one", "newer_store")
        return msgspec.json.decode(data, type=kind)
    except FileNotFoundError:
        return None
    except OSError as error:
        raise ClusterError(f"cannot read {path}: {error.strerror}. Check BIDWIRE_HOME") from None
    except MALFORMED as error:
        raise ClusterError(
            f"{path} is damaged ({error}). It holds no jobs: {if_damaged}", "damaged_store"
        ) from None
