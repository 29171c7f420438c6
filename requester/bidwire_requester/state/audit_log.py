"""Who changed what. It is part of the state, since a snapshot replaces the journal that came before it."""

import heapq
from collections import deque
from collections.abc import Iterable, Iterator

from bidwire_requester.state.records import Audited

# Of each action by each person, so that a flood of cancels pushes out nothing else.
_KEPT = 10_000


class AuditLog:
    """`access_seen` has, for each access list, the number of its last change that is in here."""

    def __init__(self, entries: Iterable[Audited], access_seen: dict[str, int]) -> None:
        self.access_seen = access_seen
        self._kept: dict[tuple[str, str], deque[tuple[int, Audited]]] = {}
        self._count = 0
        for entry in entries:
            self.add(entry)

    def add(self, entry: Audited) -> None:
        self._count += 1
        self._kept.setdefault((entry.by, entry.action), deque(maxlen=_KEPT)).append((self._count, entry))
        if entry.access_change:
            list_id, number = entry.access_change
            self.access_seen[list_id] = max(number, self.access_seen.get(list_id, 0))

    def newest_first(self) -> Iterator[Audited]:
        return (entry for _, entry in heapq.merge(*map(reversed, self._kept.values()), reverse=True))
