"""How many instances a pool should launch, and which should go. A pure function of the facts and the time."""

from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

from bidwire_requester.config.settings import Autoscale
from bidwire_shared.model.units import format_duration

# `asked`: the provider has not named it yet. `absent`: nor has a listing since, so the launch is repeated.
Stage = Literal["asked", "absent", "pending", "running", "stopped"]
InstanceState = Literal["launching", "pending", "starting", "busy", "idle", "disconnected", "stopped"]

INCOMING: tuple[InstanceState, ...] = ("launching", "pending", "starting")
_FIRST_TO_GO: dict[InstanceState, int] = {"launching": 0, "pending": 0, "idle": 1, "disconnected": 2}


class Facts(NamedTuple):
    """An instance, which has been at `stage` from `since`. `heard_at` is None until its node has joined.

    `working` says that tasks other than daemons are counted on it, and `worked_at` when they last were.
    """

    node: str
    serial: int
    stage: Stage = "running"
    since: float = 0.0
    heard_at: float | None = None
    connected: bool = False
    working: bool = False
    worked_at: float = 0.0


class Decision(NamedTuple):
    """`terminate` has each node's reason. One that is connected is to be drained first."""

    launch: int
    terminate: dict[str, str]


def state_of(facts: Facts, settings: Autoscale, now: float) -> tuple[InstanceState, float]:
    """Its state, and for how long it has been so."""
    age = now - facts.since
    if facts.stage == "stopped":
        return "stopped", age
    if facts.connected:
        return "busy" if facts.working else "idle", now - facts.worked_at
    if facts.heard_at is not None:
        return "disconnected", now - facts.heard_at
    if facts.stage != "running":
        return "pending" if facts.stage == "pending" else "launching", age
    if age <= settings.max_starting_s:
        return "starting", age
    return "disconnected", age - settings.max_starting_s


def decide(
    settings: Autoscale, instances: Sequence[Facts], wanted: int, now: float, going: int = 0
) -> Decision:
    """`wanted` new nodes would take the queued tasks. `going` more instances are still being terminated."""
    states = {each.node: state_of(each, settings, now) for each in instances}
    staying = {each.node: each for each in sorted(instances, key=lambda each: -each.serial)}
    terminate: dict[str, str] = {}

    def among(*chosen: InstanceState, for_s: float = 0.0) -> list[Facts]:
        return [
            each for name, each in staying.items() if states[name][0] in chosen and states[name][1] >= for_s
        ]

    def let_go(chosen: Iterable[Facts], reason: str, down_to: int = 0) -> None:
        for each in chosen:
            if len(staying) > down_to:
                terminate[staying.pop(each.node).node] = reason

    let_go(among("stopped"), "it has stopped")
    # A silent node's tasks may still run, and whether they are lost is the registry's to say.
    silent = [each for each in among("disconnected", for_s=settings.max_disconnected_s) if not each.working]
    let_go((each for each in silent if each.heard_at is None), "its agent never connected")
    let_go(
        (each for each in silent if each.heard_at is not None),
        f"disconnected for {format_duration(settings.max_disconnected_s)}",
    )
    let_go(
        sorted(among("idle", for_s=settings.max_idle_s), key=lambda each: each.worked_at),
        f"idle for {format_duration(settings.max_idle_s)}",
        down_to=settings.min,
    )
    let_go(
        sorted(staying.values(), key=lambda each: _FIRST_TO_GO.get(states[each.node][0], 3)),
        f"the pool is above its maximum of {settings.max}",
        down_to=settings.max,
    )
    short = max(wanted - len(among(*INCOMING)), settings.min - len(staying))
    absent = [each for each in among("launching") if each.stage == "absent"]
    let_go(absent[: max(-short, 0)], "its launch did not go through, and it is no longer needed")
    # Those that are to go still cost money, so they count against the maximum until they have gone.
    return Decision(max(min(short, settings.max - len(instances) - going), 0), terminate)
