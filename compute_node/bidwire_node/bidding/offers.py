"""A node's answer to an ask: its offers, or why it declines."""

from msgspec.structs import replace

from bidwire_node.check_result import CheckResult
from bidwire_shared.model.node_info import HOW_TO_TRUST, NodeInfo, is_trusted
from bidwire_shared.model.resources import Room, shortage, with_unified_memory
from bidwire_shared.pricing.holdings import saving
from bidwire_shared.pricing.pricer import Pricer
from bidwire_shared.protocol.messages import Ask, Bid, Decline, Fragmentation, Offer
from bidwire_shared.wire import clip


def answer(
    ask: Ask, checked: CheckResult, info: NodeInfo, room: Room, pricer: Pricer, can_follow: int
) -> Bid | Decline:
    """`room` is what is free here, and `can_follow` how many tasks could wait behind running ones."""
    if _lacks_confinement(ask, info):
        reason = f"the node cannot confine the task: {info.cannot_confine} ({HOW_TO_TRUST})"
        return Decline(ask.auction, clip(reason), cause="confinement")
    if checked.decline is not None:
        busy = checked.cause == "busy"
        return Decline(ask.auction, clip(checked.decline), checked.for_good, busy, checked.cause)
    spec, hardware = ask.spec, info.hardware
    need = spec.resources
    room = _within(room, ask.room)
    offers: list[Offer] = []
    taken = need
    before = pricer.fragmentation(hardware, room) if hardware.gpus and ask.tasks else None
    for siblings in range(ask.siblings, ask.siblings + ask.tasks):
        [quote] = pricer.quotes(need, [(hardware, room)], spec.placement, ask.lead, siblings)
        if quote is None:
            break
        taken = with_unified_memory(hardware, need, quote.shares)
        if not room.covers(taken):
            break
        price = quote.price - saving(spec, pricer, ask.wanted, info, room) if ask.wanted else quote.price
        room = room.take(taken, quote.shares, quote.picks)
        fragmentation = None
        if before is not None:
            fragmentation = Fragmentation(before, pricer.fragmentation(hardware, room))
            before = fragmentation.after
        offers.append(Offer(price + checked.surcharge, quote.shares, fragmentation, quote.picks))
    follow_on = min(ask.follow_on, can_follow)
    if offers or follow_on:
        return Bid(ask.auction, offers, follow_on, pricer.mix.version, ask.stopping)
    reason = f"busy: {shortage(hardware, room, taken)}" if ask.tasks else "busy"
    return Decline(ask.auction, reason, busy=True, cause="busy")


def _lacks_confinement(ask: Ask, info: NodeInfo) -> bool:
    needs_it = ask.untrusted and ask.spec.engine == "process" and not is_trusted(ask.owner, info.trusts)
    return needs_it and not info.confines


def _within(room: Room, other: Room) -> Room:
    if len(room.gpu_milli) != len(other.gpu_milli):
        return room
    volumes = room.volumes
    if volumes and len(volumes) == len(other.volumes):
        pairs = zip(volumes, other.volumes, strict=True)
        volumes = tuple(replace(own, taken_bytes=max(own.taken_bytes, its.taken_bytes)) for own, its in pairs)
    return Room(
        min(room.cpu_milli, other.cpu_milli),
        min(room.memory_bytes, other.memory_bytes),
        min(room.disk_bytes, other.disk_bytes),
        tuple(map(min, room.gpu_milli, other.gpu_milli)),
        volumes,
    )
