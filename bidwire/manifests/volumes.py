"""What a Kubernetes volume claim asks of a node's local volumes."""

import math
import re

from bidwire.manifests.field import Field
from bidwire_shared.model.volumes import VolumeKind, VolumeRequest
from bidwire_shared.wire import MAX_AMOUNT

KINDS: dict[str, VolumeKind] = {"lvm": "shared", "ssd": "ssd", "hdd": "hdd"}
# The storage classes of Open-Local, under its present name and its earlier one.
_LOCAL_CLASS = re.compile(r"(?:open-local|yoda)-(?:(lvm)|(?:device|mountpoint)-(ssd|hdd))(?:-.*)?")


def claim_request(name: str, claim: Field) -> VolumeRequest | None:
    """None if its storage class is not a local one."""
    if not (found := _LOCAL_CLASS.fullmatch(claim["spec"]["storageClassName"].text().strip().lower())):
        return None
    size_bytes = size_of(claim["spec"]["resources"]["requests"]["storage"])
    return VolumeRequest(name, size_bytes, KINDS[found[1] or found[2]])


def size_of(size: Field) -> int:
    if not (size_bytes := math.ceil(size.quantity(MAX_AMOUNT))):
        raise size.error("a volume needs a size above 0, such as 10Gi")
    return size_bytes
