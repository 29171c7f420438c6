"""The requester's durable state. Only records change it, the same way live and in replay."""

import msgspec

from bidwire_requester.state.contents import Contents
from bidwire_requester.state.effects import attempts, cluster, files, jobs, nodes
from bidwire_requester.state.entities import (
    Attempt,
    IllegalTransition,
)
from bidwire_requester.state.records import Fragment, Record
from bidwire_shared.errors import ClusterError

_EFFECTS = jobs.EFFECTS | attempts.EFFECTS | files.EFFECTS | nodes.EFFECTS | cluster.EFFECTS
_decode_batch = msgspec.msgpack.Decoder(list[Record | Fragment]).decode
_decode_record = msgspec.msgpack.Decoder(Record).decode


class State(Contents):
    def __init__(self) -> None:
        super().__init__()
        self._fragments: list[bytes] = []

    def apply(self, payload: bytes) -> None:
        """Replay one batch from the journal."""
        for record in _decode_batch(payload):
            try:
                if isinstance(record, Fragment):
                    self._gather(record)
                else:
                    self.record(record)
            except (LookupError, IllegalTransition) as error:
                message = f"the journal is damaged: {record!r:.200} does not follow from what came before"
                raise ClusterError(message, "damaged_store") from error

    def record(self, record: Record) -> Attempt | None:
        """Returns the attempt, if the record took one out of `live`."""
        return _EFFECTS[type(record)](self, record)

    def _gather(self, fragment: Fragment) -> None:
        if not fragment.index:
            self._fragments.clear()
        if fragment.index != len(self._fragments):
            raise IndexError(fragment.index)
        self._fragments.append(fragment.data)
        if len(self._fragments) == fragment.count:
            self.record(_decode_record(b"".join(self._fragments)))
            self._fragments.clear()
