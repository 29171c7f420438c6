"""The stored messages. Each is a MessagePack map that carries its format's version."""

from datetime import datetime
from typing import TypeVar

import msgspec

from bidwire_shared.errors import ClusterError
from bidwire_shared.model.usage import History
from bidwire_shared.protocol.messages import Leader
from bidwire_shared.wire import MALFORMED, Amount, Id, Wire

# Format 2 adds records and fields to format 1, which it reads as it is.
FORMAT = 2


class Envelope(Wire):
    version: int


class Entry(Envelope):
    """In the journal: a claim has `cluster`, a batch of records has `payload`, a heartbeat has neither.

    `batch` is random, so that a writer can recognise its own entry.
    """

    epoch: Amount
    batch: bytes
    payload: bytes | None = None
    cluster: Id | None = None


class Snapshot(Wire):
    """The state after the journal's entry `sequence`."""

    leader: Leader
    sequence: Amount
    state: bytes


class SnapshotChunk(Envelope):
    """A piece of an encoded `Snapshot`, with the CRC-32 of the whole."""

    checksum: int
    data: bytes


class StoredBids(Envelope):
    """`events` is a list of `BidEvent`, left encoded so that a search can pass over it cheaply.

    `time` is when the message was written. `closing` marks the last one of a clean stop.
    """

    time: datetime
    events: msgspec.Raw
    closing: bool = False


class StoredHistory(Envelope):
    history: History


class FileRecord(Envelope):
    """An upload, or a result of `job`, stored or last offered `at`. It has its `data`, or a `draft` has.

    An upload is for the jobs of its `owners`. Only one that format 1 stored can have several.
    An `indexed` one is an index, whose parts are files of that owner's too.
    """

    key: str
    size: Amount
    sha256: str
    at: float
    job: str = ""
    draft: str = ""
    data: bytes = b""
    owners: tuple[str, ...] = ()
    indexed: bool = False


class FileChunk(Envelope):
    data: bytes


_E = TypeVar("_E", bound=Envelope)


class DamagedStore(ClusterError):
    def __init__(self, stream: str, what: str) -> None:
        super().__init__(
            f"the JetStream stream {stream} is damaged: {what}. It was left as it is. Restore the NATS "
            "store from a backup, or start afresh with another prefix",
            "damaged_store",
        )


def unpack(kind: type[_E], data: bytes, stream: str, seq: int) -> _E:
    """Decode a stored message, or raise a `ClusterError` that tells a newer format from damage."""
    try:
        version = msgspec.msgpack.decode(data, type=Envelope).version
        if version > FORMAT:
            raise ClusterError(
                f"the JetStream stream {stream} has format {version}, and this Bidwire reads up to format "
                f"{FORMAT}. It was left as it is. Upgrade Bidwire to use it",
                "newer_store",
            )
        return msgspec.msgpack.decode(data, type=kind)
    except MALFORMED as error:
        raise DamagedStore(stream, f"message {seq} cannot be read ({error})") from None
