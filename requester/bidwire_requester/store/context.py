"""What the log and file stores of one term work with."""

from collections.abc import Awaitable, Callable
from typing import NamedTuple

from bidwire_requester.config.settings import Config
from bidwire_requester.state.durable import State
from bidwire_requester.state.records import StoreRecord
from bidwire_requester.store.space import Space
from bidwire_shared.protocol.subjects import Subjects
from bidwire_shared.transport.connection import Connection


class StoreContext(NamedTuple):
    connection: Connection
    subjects: Subjects
    config: Config
    state: State
    space: Space
    # Returns if this requester still leads, and raises `Deposed` if not.
    confirm: Callable[[], Awaitable[None]]
    # Returns once the record is stored, which proves the same.
    journal: Callable[[StoreRecord], Awaitable[None]]
