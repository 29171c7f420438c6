"""Puts a preemption into the words that `status`, `run` and `why` share."""

from bidwire_shared.model.units import format_duration
from bidwire_shared.protocol.views import Preemption


def describe_job(job: str, name: str | None, owner: str | None) -> str:
    return (f"{owner}'s " if owner else "") + f"job {job}" + (f" ({name})" if name else "")


def describe_preemption(found: Preemption) -> str:
    """It follows "was" or "is being"."""
    if found.job is None:
        cause = "preempted for a user of its GPU outside Bidwire"
    else:
        verb = "moved to make room" if found.moved else "preempted"
        cause = f"{verb} for {describe_job(found.job, found.job_name, found.owner)}"
    if found.lost_s is None:
        return cause
    lost_s = round(found.lost_s)
    return f"{cause}, which cost {f'{format_duration(lost_s)} of' if lost_s else 'no'} work"
