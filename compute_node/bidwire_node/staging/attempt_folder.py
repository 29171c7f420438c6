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
    """`path` may be a link to a folder elsewhere."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.private = path / "private"
        # The stamps of what lay at the outputs before the task started.
        self.before = self.private / "before-1"
        # A copy of unpublished outputs, from a folder that is not the node's own.
        self.saved = path / "outputs"
        # There until a task with outputs may start.
        self._disposable = self.private / "disposable-1"
        # There for as long as the outputs are to be published.
        self._identity = self.private / "identity-1"
        # Earlier releases marked a folder to keep with this link to its name, and not in the receipt.
        self._keep = self.private / "keep-1"

    @property
    def task(self) -> Path:
        return self.path.resolve() / "task"

    def make(self) -> None:
        self.private.mkdir(0o700)
        self._disposable.touch()
        self.task.mkdir(0o700)

    def let_in(self, user: str) -> None:
        os.chown(self.path, -1, pwd.getpwnam(user).pw_gid)
        self.path.chmod(0o710)

    def expect_outputs(self, identity: Identity) -> None:
        """From here on the folder stays until its outputs are published. Raises `OSError`."""
        if self.identity() is None:
            self._identity.write_bytes(encode(identity))
        self._disposable.unlink(missing_ok=True)

    def stop_publishing(self) -> None:
        """What is left is for a person to look at."""
        self._identity.unlink(missing_ok=True)

    def identity(self) -> Identity | None:
        return _read(self._identity, Identity)

    def receipt(self) -> Receipt | None:
        return _read(self.private / "receipt", Receipt)

    def write_receipt(self, receipt: Receipt) -> None:
        with contextlib.suppress(OSError, UnicodeError):
            (self.private / "receipt").write_bytes(encode(receipt))

    def stamps(self) -> bytes:
        try:
            return self.before.read_bytes()
        except FileNotFoundError:
            return b""

    def must_stay(self) -> bool:
        if os.path.islink(self._keep):
            return True
        if receipt := self.receipt():
            return receipt.kept
        return os.path.isdir(self.task) and not os.path.exists(self._disposable)

    def unpublished_name(self) -> str:
        if identity := self.identity():
            return name_of(identity)
        return self._keep.readlink().name if os.path.islink(self._keep) else f"unknown-{self.path.name}"


def name_of(identity: Identity) -> str:
    return f"{identity.job}-{identity.index}-{identity.number}"


def result_of(identity: Identity) -> Result:
    return Result(identity.job, identity.index, identity.number, rank=identity.rank)


def _read(path: Path, kind: type[_Record]) -> _Record | None:
    try:
        return msgspec.msgpack.decode(path.read_bytes(), type=kind)
    except (OSError, *MALFORMED):
        return None
