"""Slurm's short forms of lists: an array's indices, hosts, and a count for each node."""

from __future__ import annotations

import itertools
import re
from typing import Iterable, Sequence

from .refusal import Refusal

MAX_ARRAY_SIZE = 1_000_000
_MAX_HOSTS = 65_536
_RANGE = re.compile(r"([0-9]{1,9})(?:-([0-9]{1,9})(?::([0-9]{1,9}))?)?")


def array_indices(text: str) -> Sequence[int]:
    """In rising order, each once. The text is like `0,6,16-32` or `[0-15:4]`."""
    spans = []
    for part in re.sub(r"\A\[(.*)\]\Z", r"\1", text).split(","):
        found = _RANGE.fullmatch(part.strip())
        if not found or int(found[2] or found[1]) < int(found[1]) or not int(found[3] or 1):
            raise Refusal("write the indices as 0-9, 0,6,16-32 or 0-15:4, and add %4 to run four at a time")
        spans.append(range(int(found[1]), int(found[2] or found[1]) + 1, int(found[3] or 1)))
    if sum(map(len, spans)) > MAX_ARRAY_SIZE:
        raise Refusal(f"an array has at most {MAX_ARRAY_SIZE:,} elements: split it")
    return spans[0] if len(spans) == 1 else sorted(set(itertools.chain(*spans)))


def write_indices(indices: Iterable[int]) -> str:
    runs = ([n for _, n in run] for _, run in itertools.groupby(enumerate(indices), lambda at: at[1] - at[0]))
    return ",".join(f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in runs)


def hosts_in(text: str) -> list[str]:
    """`gpu[01-02],head` is gpu01, gpu02 and head."""
    hosts: list[str] = []
    for item in re.findall(r"(?:\[[^\]]*\]|[^,\s])+", text):
        names = [""]
        for at, piece in enumerate(re.split(r"\[([^\]]*)\]", item)):
            endings = _numbers(piece) if at % 2 else [piece]
            if len(hosts) + len(names) * len(endings) > _MAX_HOSTS:
                raise Refusal(f"a list names at most {_MAX_HOSTS:,} hosts")
            names = [name + ending for name in names for ending in endings]
        hosts += names
    return hosts


def _numbers(text: str) -> list[str]:
    numbers: list[str] = []
    for part in text.split(","):
        found = _RANGE.fullmatch(part)
        span = range(int(found[1]), int(found[2] or found[1]) + 1) if found else range(0)
        if not found or not 0 < len(span) <= _MAX_HOSTS - len(numbers):
            raise Refusal(f"[{text[:80]}] is not a list of hosts' numbers: write one such as gpu[01-04,07]")
        numbers += (str(number).zfill(len(found[1])) for number in span)
    return numbers


def write_counts(counts: Iterable[int]) -> str:
    """3, 3 and 2 are `3(x2),2`."""
    runs = ((count, len(list(run))) for count, run in itertools.groupby(counts))
    return ",".join(f"{count}(x{times})" if times > 1 else str(count) for count, times in runs)


def read_counts(text: str) -> list[int]:
    runs = re.findall(r"([0-9]+)(?:\(x([0-9]+)\))?", text)
    return [int(count) for count, times in runs for _ in range(int(times or 1))]


def spread(total: int, places: int) -> list[int]:
    """As evenly as can be, with the larger counts first."""
    return [total // places + (at < total % places) for at in range(places)]
