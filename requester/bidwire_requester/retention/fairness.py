"""The order in which things are removed to meet a limit, so that one owner cannot push out the others'."""

import heapq
from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping
from typing import TypeVar

_T = TypeVar("_T")


def from_largest_owners(
    items: Iterable[tuple[str, int, _T]], excess: int, staying: Mapping[str, int] = {}
) -> Iterator[_T]:
    """Enough items to free `excess`, or all: each time the first of the owner who holds most.

    Each item comes after its owner and its size. `staying` is what the owners hold besides.
    """
    held, by_owner = Counter(staying), defaultdict[str, deque[tuple[int, _T]]](deque)
    for owner, size, item in items if excess > 0 else ():
        if size:
            held[owner] += size
            by_owner[owner].append((size, item))
    owners = sorted((-held[owner], owner) for owner in by_owner)
    while excess > 0 and owners:
        less, owner = heapq.heappop(owners)
        size, item = by_owner[owner].popleft()
        yield item
        excess -= size
        if by_owner[owner]:
            heapq.heappush(owners, (less + size, owner))
