"""Sets of task indices as sorted (start, stop) pairs, so that a million waiting tasks cost two numbers."""

from bisect import bisect_right
from collections.abc import Iterable, Sequence

Ranges = list[tuple[int, int]]


def merged(pairs: Iterable[tuple[int, int]]) -> Ranges:
    """Sorted, with no empty, touching or overlapping pairs. The other functions expect this form."""
    result: Ranges = []
    for start, stop in sorted(pairs):
        if result and start <= result[-1][1]:
            result[-1] = (result[-1][0], max(result[-1][1], stop))
        elif start < stop:
            result.append((start, stop))
    return result


def of(indices: Iterable[int]) -> Ranges:
    return merged([(index, index + 1) for index in indices])


def size(ranges: Ranges) -> int:
    return sum(stop - start for start, stop in ranges)


def contains(ranges: Sequence[tuple[int, int]], index: int) -> bool:
    at = bisect_right(ranges, index, key=lambda pair: pair[0])
    return at > 0 and index < ranges[at - 1][1]


def first(ranges: Ranges, count: int) -> list[int]:
    return [index for start, stop in head(ranges, count) for index in range(start, stop)]


def head(ranges: Ranges, count: int) -> Ranges:
    """The lowest `count` indices."""
    taken: Ranges = []
    for start, stop in ranges:
        if count <= 0:
            break
        taken.append((start, min(stop, start + count)))
        count -= stop - start
    return taken


def tail(ranges: Ranges, count: int) -> Ranges:
    """The highest `count` indices."""
    return split(ranges, head(ranges, size(ranges) - count))[1]


def split(ranges: Ranges, chosen: Ranges) -> tuple[Ranges, Ranges]:
    """The part of `ranges` inside `chosen`, and the part outside."""
    inside: Ranges = []
    outside: Ranges = []
    at = 0
    for start, stop in ranges:
        position = start
        while at < len(chosen) and chosen[at][0] < stop:
            low, high = max(chosen[at][0], position), min(chosen[at][1], stop)
            if low < high:
                if position < low:
                    outside.append((position, low))
                inside.append((low, high))
                position = high
            if chosen[at][1] > stop:
                break
            at += 1
        if position < stop:
            outside.append((position, stop))
    return inside, outside
