"""How much of a disk Bidwire leaves free, and how it knows a full one."""

import errno

_MOST_RESERVED_BYTES = 2**30


def reserve_bytes(disk_bytes: int) -> int:
    """Tasks may not take this last part of a disk. The store leaves twice as much, so that it stops first."""
    return min(disk_bytes // 16, _MOST_RESERVED_BYTES)


def is_disk_full(error: object) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)
