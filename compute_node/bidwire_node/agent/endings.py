"""Words an attempt's end for the requester, from what the keeper, the engine and the publisher said."""

from msgspec.structs import replace

from bidwire_node.events import Delivered, ExitOverride
from bidwire_node.keeper.protocol import DISK_FULL, Exited, Identity
from bidwire_shared.protocol.messages import Ended
from bidwire_shared.wire import clip


def overruled(exited: Exited, override: ExitOverride) -> Exited | None:
    """The exit as the override has it, or None if the task's own stands.

    Work that was finished is kept, unless it was done on a faulty device.
    """
    if exited.how == "lost" or (exited.how == "exited" and exited.exit_code == 0 and not override.rerun):
        return None
    return replace(exited, how="exited", exit_code=override.exit_code, error=override.error)


def ended(identity: Identity, exited: Exited, delivered: Delivered | None = None) -> Ended:
    """An error fails the task, whatever its exit code."""
    error, fresh = exited.error and clip(exited.error), identity.fresh_folder
    report = Ended(exited.seq, exited.at, exited.how, exited.exit_code, error, exited.started_at, fresh)
    printed = exited.stdout_bytes + exited.stdout_lost, exited.stderr_bytes + exited.stderr_lost
    report = replace(
        report, stdout_bytes=printed[0], stderr_bytes=printed[1], usage=exited.usage, metrics=exited.metrics
    )
    # It was awarded just as something else filled the disk. The node now declines until there is room.
    if exited.started_at is None and error and DISK_FULL in error:
        report = replace(report, rerun=True)
    if delivered is None:
        return report
    if delivered.error:
        # What went wrong first stays in front: an output is mostly missing because the command failed.
        first = error or (exited.exit_code and f"exit code {exited.exit_code}")
        error = clip(f"{first}; also, {delivered.error}" if first else delivered.error)
    return replace(report, error=error, result=delivered.result, digest=delivered.digest)
