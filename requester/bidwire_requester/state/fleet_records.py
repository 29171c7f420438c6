"""The journal's records about launched instances, each known by the name of its node."""

from bidwire_shared.wire import Wire


class LaunchPlanned(Wire, tag="launch_planned"):
    """It is committed before each call to launch, which also stops a deposed leader from making one."""

    node: str
    pool: str
    provider: str
    serial: int
    cpu_milli: int
    gpus: int
    at: float


class InstanceSeen(Wire, tag="instance_seen"):
    """The provider named it. `started_at` is None while it is only a request."""

    node: str
    id: str
    started_at: float | None = None


class InstanceDrained(Wire, tag="instance_drained"):
    """Whether its node's drain is the scaler's own, and so the scaler's to undo."""

    node: str
    drained: bool


class InstanceDoomed(Wire, tag="instance_doomed"):
    """It is to be terminated, whoever leads, and its node may not join again."""

    node: str
    reason: str
    at: float


class InstanceStopped(Wire, tag="instance_stopped"):
    """Its usage ends."""

    node: str
    at: float


class InstanceTerminated(Wire, tag="instance_terminated"):
    """It is remembered for a while, since listings lag and its agent may take a moment to die."""

    node: str


class InstanceForgotten(Wire, tag="instance_forgotten"):
    node: str


FleetRecord = (
    LaunchPlanned
    | InstanceSeen
    | InstanceDrained
    | InstanceDoomed
    | InstanceStopped
    | InstanceTerminated
    | InstanceForgotten
)
