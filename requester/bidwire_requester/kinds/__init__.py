"""The kinds of job. Each says what it wants, where it may run, and what an ending means."""

from bidwire_requester.kinds.batch import Batch
from bidwire_requester.kinds.every_node import Daemon, Ops
from bidwire_requester.kinds.gang import Gang, GangService
from bidwire_requester.kinds.service import Service
from bidwire_requester.kinds.verified import Verified
from bidwire_shared.model.job import JobSpec

KINDS: dict[str, Batch] = {
    "batch": Batch(),
    "verified": Verified(),
    "service": Service(),
    "ops": Ops(),
    "daemon": Daemon(),
    "batch across nodes": Gang(),
    "service across nodes": GangService(),
}


def kind_of(spec: JobSpec) -> Batch:
    if spec.nodes > 1:
        return KINDS[f"{spec.type} across nodes"]
    return KINDS["verified" if spec.verify else spec.type]
