"""Local volumes: what a node offers, what a task asks for, and which request goes on which volume."""

from collections.abc import Iterator
from functools import lru_cache
from typing import Annotated, Literal, get_args

from msgspec import Meta

from bidwire_shared.wire import Amount, Name, Wire

MAX_VOLUMES = 64
VARIABLE_PREFIX = "BIDWIRE_VOLUME_"
# Where a container or a module finds a volume that names no target.
MOUNT_FOLDER = "/bidwire-volumes"
# Dividing requests among shared volumes is bin packing, so the search gives up after this many steps.
_MOST_TRIES = 2000

VolumeKind = Literal["shared", "ssd", "hdd"]
KINDS: tuple[VolumeKind, ...] = get_args(VolumeKind)
VolumeIndex = Annotated[int, Meta(ge=0, lt=MAX_VOLUMES)]
# For each of a task's requests, in their order, the index of its volume on the node.
Picks = Annotated[tuple[VolumeIndex, ...], Meta(max_length=MAX_VOLUMES)]
# A volume's id is its folder on the node, which stays the same when others come and go.
VolumeIds = Annotated[tuple[Name, ...], Meta(max_length=MAX_VOLUMES)]


class VolumeRequest(Wire):
    """A part of a shared volume, or a whole disk of at least this size. A container sees it at `target`."""

    name: Name
    size_bytes: Amount
    kind: VolumeKind = "shared"
    target: Name = ""

    @property
    def variable(self) -> str:
        return VARIABLE_PREFIX + self.name.upper().replace("-", "_")

    @property
    def mount_point(self) -> str:
        return self.target or f"{MOUNT_FOLDER}/{self.name}"


class Volume(Wire):
    """One of a node's. Only in a `Room` is any of it taken, and then perhaps more than there is."""

    kind: VolumeKind
    size_bytes: Amount
    taken_bytes: int = 0

    @property
    def free_bytes(self) -> int:
        return self.size_bytes - self.taken_bytes

    def share_of(self, request: VolumeRequest) -> int:
        """How much of it the request takes, which is also how much its task may write."""
        return request.size_bytes if self.kind == request.kind == "shared" else self.size_bytes


Requests = Annotated[tuple[VolumeRequest, ...], Meta(max_length=MAX_VOLUMES)]
Volumes = Annotated[tuple[Volume, ...], Meta(max_length=MAX_VOLUMES)]


def after_taking(volumes: Volumes, requests: Requests, picks: Picks, times: int = 1) -> Volumes:
    """A pick past the end stands for a volume that the node no longer has."""
    left = list(volumes)
    for request, index in zip(requests, picks, strict=True):
        if index < len(left):
            its = left[index]
            left[index] = Volume(its.kind, its.size_bytes, its.taken_bytes + times * its.share_of(request))
    return tuple(left)


def fit_on(volumes: Volumes, requests: Requests, picks: Picks) -> bool:
    """Whether the requests fit on exactly these volumes."""
    if len(picks) != len(requests) or any(index >= len(volumes) for index in picks):
        return False
    left = after_taking(volumes, requests, picks)
    return all(
        left[index].kind == request.kind
        and left[index].size_bytes >= request.size_bytes
        and left[index].free_bytes >= 0
        for request, index in zip(requests, picks, strict=True)
    )


@lru_cache(maxsize=4096)
def pick_volumes(volumes: Volumes, requests: Requests) -> Picks | None:
    """Each request, the largest first, gets the tightest volume of its kind that leaves room for the rest."""
    picks = [0] * len(requests)
    for kind in KINDS:
        order = [at for at, request in enumerate(requests) if request.kind == kind]
        order.sort(key=lambda at: -requests[at].size_bytes)
        free = {index: volume.free_bytes for index, volume in enumerate(volumes) if volume.kind == kind}
        sizes = [requests[at].size_bytes for at in order]
        if (found := _search(free, sizes, kind != "shared", iter(range(_MOST_TRIES, 0, -1)))) is None:
            return None
        for at, index in zip(order, found, strict=True):
            picks[at] = index
    return tuple(picks)


def _search(free: dict[int, int], sizes: list[int], whole: bool, tries: Iterator[int]) -> list[int] | None:
    if not sizes:
        return []
    if sum(sizes) > sum(left for left in free.values() if left >= sizes[-1]):
        return None
    # Of volumes with equal room, only the first is worth trying.
    fitting = {left: index for index, left in reversed(free.items()) if left >= sizes[0]}
    # No other choice of a whole disk could leave more for the smaller requests.
    for left, index in sorted(fitting.items())[: 1 if whole else None]:
        if not next(tries, 0):
            break
        rest = _search(free | {index: 0 if whole else left - sizes[0]}, sizes[1:], whole, tries)
        if rest is not None:
            return [index, *rest]
    return None


def lacking_kinds(volumes: Volumes, requests: Requests) -> list[VolumeKind]:
    of_kind = ((kind, tuple(request for request in requests if request.kind == kind)) for kind in KINDS)
    return [kind for kind, its in of_kind if pick_volumes(volumes, its) is None]


def looseness(volumes: Volumes, requests: Requests, picks: Picks) -> float:
    """The part of the picked volumes' room that is not asked for: 0 for an exact fit, and never 1."""
    room = sum(volumes[index].free_bytes for index in set(picks))
    return 1 - sum(request.size_bytes for request in requests) / max(room, 1)
