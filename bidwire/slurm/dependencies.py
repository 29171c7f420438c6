"""Turns --dependency into the jobs that a job runs after."""

import re
from typing import NamedTuple

from bidwire.slurm.runtime.arguments import Option
from bidwire.slurm.runtime.numbers import id_of

_JOB = re.compile(r"[0-9a-f]{16}|[0-9]{1,10}(?:_(?:[0-9]+|\*))?")
# These can be honoured only if they are met already.
INSTEAD = {
    "after": "a job can wait for another's end, and not for its start: use afterany, or submit it later",
    "afternotok": "a job cannot wait for a failure: use afterany, and let the script see how the other went",
}


class Condition(NamedTuple):
    kind: str
    job: str


class Dependencies(NamedTuple):
    after: tuple[str, ...] = ()
    after_any: tuple[str, ...] = ()
    # What waits for a whole array here, where Slurm would wait for one element.
    is_widened: bool = False


def conditions(option: Option) -> list[Condition]:
    if "?" in option.value:
        raise option.refusal("a job waits for all of its dependencies: join them with commas")
    found = []
    for part in filter(None, option.value.split(",")):
        kind, *jobs = ("afterany", part) if _JOB.fullmatch(part) else part.split(":")
        if kind.lower() == "singleton" and not jobs:
            found.append(Condition("singleton", ""))
        elif (
            kind.lower() in ("afterok", "afterany", "aftercorr", *INSTEAD)
            and jobs
            and all(map(_JOB.fullmatch, jobs))
        ):
            found += (Condition(kind.lower(), job) for job in jobs)
        else:
            raise option.refusal(
                "write afterok:ID, afterany:ID or singleton, with the id that sbatch printed"
            )
    return found


def unchecked(option: Option) -> Dependencies:
    """For a dry run, in which the jobs need not exist."""
    found = conditions(option)
    if odd := next((each.kind for each in found if each.kind in INSTEAD), None):
        raise option.refusal(INSTEAD[odd])
    ids = [(kind, job if len(job) == 16 else id_of(int(job.partition("_")[0]))) for kind, job in found if job]
    return Dependencies(
        tuple(job for kind, job in ids if kind != "afterany"),
        tuple(job for kind, job in ids if kind == "afterany"),
    )
