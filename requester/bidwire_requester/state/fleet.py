"""The launched instances and their past usage, as the journal knows them. Snapshots store these by name."""

from msgspec import Struct

from bidwire_requester.state import fleet_records
from bidwire_requester.state.fleet_records import FleetRecord

MAX_LIFETIMES = 10_000
MAX_DAYS = 10_000
_DAY_S = 86400


class Instance(Struct, omit_defaults=True, gc=False):
    """`ids` are the provider's: none before it has answered, and several only if it launched twice."""

    node: str
    pool: str
    provider: str
    serial: int
    cpu_milli: int
    gpus: int
    planned_at: float
    ids: tuple[str, ...] = ()
    started_at: float | None = None
    stopped_at: float | None = None
    drained: bool = False
    doom: str = ""
    doomed_at: float = 0.0
    terminated: bool = False

    def usage_until(self, end: float) -> "Usage | None":
        if self.started_at is None or end <= self.started_at:
            return None
        seconds = end - self.started_at
        cpu_s, gpu_s = seconds * self.cpu_milli / 1000, seconds * self.gpus
        return Usage(self.pool, self.started_at, end, seconds, cpu_s, gpu_s)


class Usage(Struct, frozen=True, array_like=True, gc=False):
    """Seconds of use, spread evenly from `start` to `end`."""

    pool: str
    start: float
    end: float
    node_s: float
    cpu_s: float
    gpu_s: float

    def within(self, start: float, end: float) -> "Usage | None":
        start, end = max(start, self.start), min(end, self.end)
        if end <= start:
            return None
        part = (end - start) / (self.end - self.start)
        return Usage(self.pool, start, end, self.node_s * part, self.cpu_s * part, self.gpu_s * part)

    def plus(self, other: "Usage | None") -> "Usage":
        if other is None:
            return self
        return Usage(
            self.pool,
            min(self.start, other.start),
            max(self.end, other.end),
            self.node_s + other.node_s,
            self.cpu_s + other.cpu_s,
            self.gpu_s + other.gpu_s,
        )


class Fleet(Struct, omit_defaults=True):
    """`lifetimes` has the latest instances to stop. Earlier ones are summed in `days`, by pool and day."""

    instances: dict[str, Instance] = {}
    last_serial: int = 0
    lifetimes: list[Usage] = []
    days: dict[tuple[str, int], Usage] = {}

    def bars(self, node: str) -> bool:
        """Whether an agent of this name is on an instance that is going, and so must not join."""
        return node in self.instances and bool(self.instances[node].doom)

    def apply(self, record: FleetRecord) -> None:
        if isinstance(record, fleet_records.LaunchPlanned):
            self._planned(record)
            return
        instance = self.instances[record.node]
        match record:
            case fleet_records.InstanceSeen():
                if record.id not in instance.ids:
                    instance.ids += (record.id,)
                if instance.started_at is None:
                    instance.started_at = record.started_at
            case fleet_records.InstanceDrained():
                instance.drained = record.drained
            case fleet_records.InstanceDoomed():
                instance.doom, instance.doomed_at = record.reason, record.at
            case fleet_records.InstanceStopped():
                instance.stopped_at = record.at
                if usage := instance.usage_until(record.at):
                    self._keep(usage)
            case fleet_records.InstanceTerminated():
                instance.terminated = True
            case fleet_records.InstanceForgotten():
                del self.instances[record.node]

    def _planned(self, record: fleet_records.LaunchPlanned) -> None:
        self.last_serial = max(self.last_serial, record.serial)
        if record.node not in self.instances:
            self.instances[record.node] = Instance(
                record.node,
                record.pool,
                record.provider,
                record.serial,
                record.cpu_milli,
                record.gpus,
                planned_at=record.at,
            )

    def _keep(self, usage: Usage) -> None:
        self.lifetimes.append(usage)
        if len(self.lifetimes) > MAX_LIFETIMES:
            oldest = self.lifetimes.pop(0)
            for day in range(int(oldest.start // _DAY_S), int(oldest.end // _DAY_S) + 1):
                if part := oldest.within(day * _DAY_S, (day + 1) * _DAY_S):
                    self.days[part.pool, day] = part.plus(self.days.get((part.pool, day)))
            while len(self.days) > MAX_DAYS:
                del self.days[next(iter(self.days))]
