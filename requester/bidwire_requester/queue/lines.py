"""The shapes that wait, in fair order: by their owner's share, and then by priority and age."""

import heapq
import math
from bisect import bisect_left, insort
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import count
from typing import Generic, NamedTuple, TypeVar

from bidwire_requester.queue.shares import Owner, Shares

# The negated priority, then the order of arrival. The lower goes first.
SortKey = tuple[int, int]
Item = TypeVar("Item")


@dataclass(slots=True, eq=False)
class Line(Generic[Item]):
    """One owner's GPU work, or their other work, since each goes by another share.

    The line without an owner has the jobs that an admin has put ahead of everyone's.
    """

    owner: Owner | None
    of_gpus: bool
    number: int
    # Sorted. No two have the same key.
    shapes: list[tuple[SortKey, Item]] = field(default_factory=list)
    place: "Place | None" = None


class Place(NamedTuple):
    """A line's place among the others. The lower goes first."""

    score: float
    first: SortKey
    line: int


class Lines(Generic[Item]):
    """A line's place is worked out only when it is needed, and only if it may have changed."""

    def __init__(self, shares: Shares) -> None:
        self._shares = shares
        self._lines: dict[tuple[Owner | None, bool], Line[Item]] = {}
        self._ranked: list[tuple[Place, Line[Item]]] = []
        self._stale: dict[Line[Item], None] = {}
        # How many shapes each owner has waiting.
        self.waiting: Counter[Owner | None] = Counter()
        self._numbers = count()
        self._ranked_for: object = None

    def __bool__(self) -> bool:
        return bool(self.waiting)

    def __iter__(self) -> Iterator[Item]:
        """It reaches a line only when that is next, so the first few cost little."""
        heads: list[tuple[float, SortKey, int, int, list[tuple[SortKey, Item]]]] = []
        for place, line in [*self.ranked(), (Place(math.inf, (0, 0), 0), None)]:
            while heads and heads[0][:3] < place:
                score, _, number, at, shapes = heapq.heappop(heads)
                yield shapes[at][1]
                if at + 1 < len(shapes):
                    heapq.heappush(heads, (score, shapes[at + 1][0], number, at + 1, shapes))
            if line and line.shapes:
                heapq.heappush(heads, (*place, 0, line.shapes.copy()))

    def line(self, owner: Owner | None, of_gpus: bool) -> Line[Item]:
        if (key := (owner, of_gpus and owner is not None)) not in self._lines:
            self._lines[key] = Line(*key, next(self._numbers))
        return self._lines[key]

    def add(self, line: Line[Item], key: SortKey, shape: Item) -> None:
        insort(line.shapes, (key, shape), key=lambda entry: entry[0])
        self.waiting[line.owner] += 1
        self._stale[line] = None

    def remove(self, line: Line[Item], key: SortKey) -> None:
        del line.shapes[bisect_left(line.shapes, (key,))]
        self.waiting[line.owner] -= 1
        if not self.waiting[line.owner]:
            del self.waiting[line.owner]
        self._stale[line] = None

    def share_changed(self, owner: Owner) -> None:
        if owner in self.waiting and self.is_contested:
            for of_gpus in True, False:
                self._stale[self.line(owner, of_gpus)] = None

    def time_passed(self) -> None:
        """Recent use grows and fades."""
        self._ranked_for = None

    @property
    def is_contested(self) -> bool:
        return len(self.waiting) > 1

    def score(self, line: Line[Item]) -> float:
        """With one owner waiting, their own priorities decide between their two lines."""
        if line.owner is None:
            return -math.inf
        return self._shares.score(line.owner, line.of_gpus) if self.is_contested else 0.0

    def ranked(self) -> list[tuple[Place, Line[Item]]]:
        """The lines that have a shape. The caller must not change the list, and the next call may."""
        if self._ranked_for != (basis := (self.is_contested, self._shares.capacity)):
            self._ranked_for = basis
            self._stale.update((line, None) for _, line in self._ranked)
        for line in self._stale:
            if line.place:
                del self._ranked[bisect_left(self._ranked, (line.place,))]
            line.place = Place(self.score(line), line.shapes[0][0], line.number) if line.shapes else None
            if line.place:
                insort(self._ranked, (line.place, line))
        self._stale.clear()
        return self._ranked
