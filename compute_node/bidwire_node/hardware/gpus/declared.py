"""Names the GPUs that a node's owner declares."""

import hashlib


def declared_ids(node: str, count: int) -> tuple[str, ...]:
    """Ids in the form of real ones, the same at every start and different on every node."""
    digests = (hashlib.sha256(f"{node}/{index}".encode()).hexdigest() for index in range(count))
    return tuple(f"GPU-{d[:8]}-{d[8:12]}-{d[12:16]}-{d[16:20]}-{d[20:32]}" for d in digests)
