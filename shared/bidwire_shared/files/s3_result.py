"""Finds a result that was published to S3, where anyone may have removed a part of it since."""

import msgspec

from bidwire_shared.errors import ClusterError
from bidwire_shared.files.s3 import S3, Object
from bidwire_shared.protocol.transfer import COMPLETION, Completion


def result_objects(s3: S3, address: str) -> list[Object]:
    """All of them, or a `ClusterError`. Blocks."""
    objects = s3.find(f"{address}/")
    try:
        published = msgspec.json.decode(s3.read(address + COMPLETION, 4096), type=Completion).objects
    except msgspec.DecodeError:
        raise ClusterError(f"this version of Bidwire cannot read {address}{COMPLETION}", "damaged") from None
    if len(objects) < published:
        raise ClusterError(
            f"{address} has only {len(objects):,} of its {published:,} objects left", "expired"
        )
    return objects
