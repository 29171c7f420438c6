"""What a node says about itself."""

from typing import Annotated

from msgspec import Meta
from msgspec.structs import replace

from bidwire_shared.model.resources import MAX_GPUS, WHOLE_GPU, Hardware, Resources, Room, whole_room
from bidwire_shared.model.volumes import Picks, VolumeIds, VolumeIndex
from bidwire_shared.wire import Amount, Name, Reason, Wire, encode

# It goes into the journal as one record.
MAX_INFO_BYTES = 256 * 1024
MAX_TRUSTED = 256
MAX_HOLDS = 128
# Among the clients that a node trusts. No name has this form in a subject.
EVERYONE = "*"
HOW_TO_TRUST = "mend that, or start the node with --trust NAME to run that client's tasks unconfined"

Names = Annotated[tuple[Name, ...], Meta(max_length=64)]
DeviceIndex = Annotated[int, Meta(ge=0, lt=MAX_GPUS)]
# In the reason for withholding a GPU, these words have preemptible tasks leave it.
OUTSIDE_USE = "outside Bidwire"
# The one reason for withholding a volume that is no fault.
BEING_EMPTIED = "an earlier task's files are being removed"


class JobLimits(Wire):
    """The most that one task may ask of a node."""

    cpu_milli: Amount
    memory_bytes: Amount
    disk_bytes: Amount
    gpu_milli: Amount


class Features(Wire):
    """What a node can do, or what a job needs. None means that a node has not said."""

    engines: Names | None = None
    storages: Names | None = None
    publishers: Names | None = None
    verifiers: Names | None = None


class NodeInfo(Wire):
    """`gpu_ids` are the devices' UUIDs, in the order of `hardware.gpus`.

    `cuda_indices` maps a device's index here to CUDA's under CUDA_DEVICE_ORDER=PCI_BUS_ID, if that is sure.

    `withheld_gpus` maps the index of a device that is not on offer to the reason, such as use outside
    Bidwire. `labels` include `name`, `pool`, `os` and `arch`. `keeps_results` says that the node has the
    only copy of a result, which it is still trying to publish.

    A node that `confines` can keep a process task apart from the machine. Otherwise `cannot_confine` says why
    not and how to mend it. It `trusts` some clients as it does the cluster's owner.

    With `fixed_timeouts`, its keeper is too old to change the timeout of a task that runs.
    It bids lower for a task whose environment or checkpoint it `holds`: see `pricing/holdings.py`.
    """

    name: Annotated[str, Meta(min_length=1, max_length=253)]
    hardware: Hardware
    gpu_ids: Annotated[tuple[Name, ...], Meta(max_length=MAX_GPUS)] = ()
    withheld_gpus: dict[DeviceIndex, Reason] = {}
    version: Name = ""
    pool: Name = "default"
    labels: Annotated[dict[Name, Name], Meta(max_length=128)] = {}
    job_limits: JobLimits | None = None
    features: Features = Features()
    keeps_results: bool = False
    cuda_indices: dict[DeviceIndex, DeviceIndex] = {}
    confines: bool = False
    cannot_confine: Reason = ""
    trusts: Annotated[tuple[Name, ...], Meta(max_length=MAX_TRUSTED)] = ()
    fixed_timeouts: bool = False
    holds: Annotated[tuple[Name, ...], Meta(max_length=MAX_HOLDS)] = ()
    # Whether its agent serves streams into its tasks.
    streams: bool = False
    # As for GPUs: the ids of `hardware.volumes`, and why some are not on offer.
    volume_ids: VolumeIds = ()
    withheld_volumes: dict[VolumeIndex, Reason] = {}

    def __post_init__(self) -> None:
        if len(self.gpu_ids) != len(self.hardware.gpus):
            raise ValueError("each GPU needs one id")
        if any(index >= len(self.gpu_ids) for index in self.withheld_gpus):
            raise ValueError("a withheld GPU is not among the node's GPUs")
        if len(self.volume_ids) != len(self.hardware.volumes):
            raise ValueError("each volume needs one id")
        if any(index >= len(self.volume_ids) for index in self.withheld_volumes):
            raise ValueError("a withheld volume is not among the node's volumes")
        if len(encode(self)) > MAX_INFO_BYTES:
            raise ValueError(f"a node's info is over the limit of {MAX_INFO_BYTES} bytes")

    def picks_of(self, ids: VolumeIds) -> Picks:
        """A volume that the node no longer has gets an index past the end."""
        own = self.volume_ids
        return tuple(own.index(each) if each in own else len(own) for each in ids)


def is_trusted(client: str, trusts: tuple[str, ...]) -> bool:
    return client in trusts or EVERYONE in trusts


def offered_room(info: NodeInfo) -> Room:
    """The node's room with no task on it."""
    withheld = tuple((device, WHOLE_GPU) for device in info.withheld_gpus)
    volumes = tuple(
        replace(volume, taken_bytes=volume.size_bytes) if index in info.withheld_volumes else volume
        for index, volume in enumerate(info.hardware.volumes)
    )
    return replace(whole_room(info.hardware).take(Resources(cpu_milli=0), withheld), volumes=volumes)
