"""What a publisher may take over from a checkpoint's last save, in place of sending it again."""

from typing import NamedTuple

from bidwire_shared.files.hash_cache import HashCache


class Earlier(NamedTuple):
    """The files `unchanged` are the same in the save at `address`, which lies beside the new one."""

    hashes: HashCache | None = None
    address: str = ""
    unchanged: frozenset[str] = frozenset()


NOTHING = Earlier()
