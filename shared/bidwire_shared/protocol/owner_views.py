"""What the requester answers about the jobs' owners. The fields are the CLI's JSON."""

from datetime import datetime

from bidwire_shared.protocol.node_views import Amounts
from bidwire_shared.protocol.views import View


class UserView(View):
    """`share` is the part of the cluster that is theirs while they and all who have work now want more.

    `gpu_limit_milli` bounds the GPU that they hold less the preemptible part. `recent_use` is the part of the
    cluster that they have held, in a mean where a day ago counts half. `running` and `queued` count tasks.
    """

    owner: str
    weight: float
    gpu_limit_milli: int | None
    share: float
    held: Amounts
    preemptible_gpu_milli: int
    recent_use: float
    running: int
    queued: int


class OwnerUsage(View):
    """What an owner's attempts held from `start` to `end`."""

    owner: str
    start: datetime
    end: datetime
    cpu_hours: float
    gpu_hours: float
