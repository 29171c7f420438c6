"""The folder of one staged attempt, and the records in it that say what may become of it.

It may be removed only once a record says that it holds no unpublished outputs. So a record that could not
be written, or was lost with the machine, costs room and never work.
"""

import contextlib
import os
import pwd
from pathlib import Path
from typing import TypeVar

import msgspec

from bidwire_node.keeper.protocol import Identity
from bidwire_shared.protocol.transfer import Result
from bidwire_shared.wire import MALFORMED, Wire, encode

_Record = TypeVar("_Record")


class Receipt(Wire, tag="receipt-1"):
    """How publishing ended. Spares a restarted agent doing it again, from a folder that may have changed.

    `kept` says that the folder must stay. `ran_well` is a long run that exited with 0: if an output of it
    is missing, it has probably got another name.
    """

    result: str | None
    digest: str | None
    error: str | None
    stderr_bytes: int = 0
    kept: bool = False
    ran_well: bool = False
    lost: bool = False


class AttemptFolder:
    """`path` lies in a folder whose path is real. It may itself be a link to a folder elsewhere."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.private = path / "private"
        # There until a task with outputs may start.
        self._disposable = f"{self.private}/disposable-1"
        # There for as long as the outputs are to be published.
        self._identity = f"{self.private}/identity-1"
        self._receipt = f"{self.private}/receipt"
        # A link to the name under which the folder is to stay, whatever becomes of its outputs.
        self._keep = f"{self.private}/keep-1"

    @property
    def before(self) -> Path:
        """The stamps of what lay at the outputs before the task started."""
        return self.private / "before-1"

    @property
    def saved(self) -> Path:
        """A copy of unpublished outputs, from a folder that is not the node's own."""
        return self.path / "outputs"

    @property
    def task(self) -> Path:
        return (self.path.resolve() if os.path.islink(self.path) else self.path) / "task"

    def make(self) -> None:
        self.private.mkdir(0o700)
        _write(self._disposable, b"")
        self.task.mkdir(0o700)

    def let_in(self, user: str) -> None:
        os.chown(self.path, -1, pwd.getpwnam(user).pw_gid)
        self.path.chmod(0o710)

    def expect_outputs(self, identity: Identity) -> None:
        """From here on the folder stays until its outputs are published. Raises `OSError`."""
        if os.path.exists(self._disposable):
            # It is empty. Truncating it all the same would have ext4 write it out at once.
            _write(self._disposable, encode(identity), "r+b")
            os.rename(self._disposable, self._identity)
        elif self.identity() is None:
            _write(self._identity, encode(identity))

    def stop_publishing(self) -> None:
        """What is left is for a person to look at."""
        Path(self._identity).unlink(missing_ok=True)

    def identity(self) -> Identity | None:
        return _read(self._identity, Identity)

    def receipt(self) -> Receipt | None:
        return _read(self._receipt, Receipt)

    def write_receipt(self, receipt: Receipt) -> None:
        with contextlib.suppress(OSError, UnicodeError):
            _write(self._receipt, encode(receipt))

    def stamps(self) -> bytes:
        try:
            return self.before.read_bytes()
        except FileNotFoundError:
            return b""

    def pin(self, name: str) -> None:
        """It has work besides its outputs, so it is to stay under this name until a person deletes it."""
        with contextlib.suppress(OSError):
            os.symlink(name, self._keep)

    def pinned_name(self) -> str | None:
        return Path(self._keep).readlink().name if os.path.islink(self._keep) else None

    def must_stay(self) -> bool:
        if self.pinned_name():
            return True
        if receipt := self.receipt():
            return receipt.kept
        return os.path.isdir(self.task) and not os.path.exists(self._disposable)

    def unpublished_name(self, identity: Identity | None = None) -> str:
        identity = identity or self.identity()
        return self.pinned_name() or (name_of(identity) if identity else f"unknown-{self.path.name}")


def name_of(identity: Identity) -> str:
    return f"{identity.job}-{identity.index}-{identity.number}"


def checkpoint_name(identity: Identity) -> str:
    return f"{name_of(identity)}-checkpoint"


def result_of(identity: Identity) -> Result:
    return Result(identity.job, identity.index, identity.number, rank=identity.rank)


def _write(path: str, data: bytes, mode: str = "wb") -> None:
    with open(path, mode) as file:
        file.write(data)


def _read(path: str, kind: type[_Record]) -> _Record | None:
    try:
        with open(path, "rb") as file:
            return msgspec.msgpack.decode(file.read(), type=kind)
    except (OSError, *MALFORMED):
        return None
