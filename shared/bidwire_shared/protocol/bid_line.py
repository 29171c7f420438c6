"""One event of the bid stream as a line for people."""

from bidwire_shared.model.resources import WHOLE_GPU
from bidwire_shared.protocol.auction_views import BidEvent
from bidwire_shared.protocol.views import GpuShare
from bidwire_shared.text import printable

_SHORT_ID = 8


def bid_line(event: BidEvent) -> str:
    """The local time, what happened, and its details."""
    time = event.time.astimezone().time().isoformat("milliseconds")
    return f"{time} {event.event:<8} {bid_details(event)}"


def bid_details(event: BidEvent) -> str:
    parts = []
    if event.job:
        job = event.job[:_SHORT_ID]
        parts.append(f"{job} ({event.job_name})" if event.job_name else job)
    if event.node:
        parts.append(f"node={event.node}")
    if event.tasks:
        parts.append(f"tasks={event.tasks}")
    if event.rank is not None:
        parts.append(f"rank={event.rank}")
    if event.price is not None:
        parts.append(f"price={_number(event.price)}")
    if change := event.fragmentation:
        parts.append(f"fragmentation={_number(change.before)}->{_number(change.after)}")
    if event.gpus:
        parts.append(f"gpus={','.join(map(_share, event.gpus))}")
    if event.stops:
        parts.append(f"stops={','.join(f'{each.job[:_SHORT_ID]}/{each.index}' for each in event.stops)}")
    if event.reason:
        parts.append(event.reason)
    return printable("  ".join(parts))


def _number(value: float) -> str:
    # Adding zero turns -0.0 into 0.0.
    return f"{round(value, 3) + 0.0:.12g}"


def _share(gpu: GpuShare) -> str:
    return gpu.id if gpu.gpu_milli == WHOLE_GPU else f"{gpu.id}:{gpu.gpu_milli / WHOLE_GPU:g}"
