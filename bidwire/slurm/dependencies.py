"""Turns --dependency into the jobs that a job runs after."""

import glob
import re
from typing import TYPE_CHECKING, NamedTuple

from bidwire.slurm.numbering import find_job
from bidwire.slurm.runtime.arguments import Option
from bidwire.slurm.runtime.numbers import id_of
from bidwire_shared.errors import InputError
from bidwire_shared.model.job import ENDED_STATES

if TYPE_CHECKING:
    from bidwire.client.async_client import AsyncClient

_JOB = re.compile(r"[0-9a-f]{16}|[0-9]{1,10}(?:_(?:[0-9]+|\*))?")
_INSTEAD = {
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
            kind.lower() in ("afterok", "afterany", "aftercorr", *_INSTEAD)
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
    if odd := next((each.kind for each in found if each.kind in _INSTEAD), None):
        raise option.refusal(_INSTEAD[odd])
    ids = [(kind, job if len(job) == 16 else id_of(int(job.partition("_")[0]))) for kind, job in found if job]
    return Dependencies(
        tuple(job for kind, job in ids if kind != "afterany"),
        tuple(job for kind, job in ids if kind == "afterany"),
    )


async def dependencies(client: "AsyncClient", option: Option, name: str) -> Dependencies:
    after: list[str] = []
    after_any: list[str] = []
    is_widened = False
    for kind, text in conditions(option):
        if kind == "singleton":
            same = await client.jobs(
                states=("queued", "running"), name=glob.escape(name), owner=client.identity
            )
            after_any += (job.id for job in same)
            continue
        try:
            job, tasks = await find_job(client, text.removesuffix("_*"))
        except InputError as error:
            raise option.refusal(error.message) from None
        if kind not in _INSTEAD:
            (after_any if kind == "afterany" else after).append(job.id)
            is_widened |= kind == "aftercorr" or tasks is not None
        # These two can be honoured only if they are met already.
        elif job.counts["queued"] if kind == "after" else job.state not in ENDED_STATES - {"succeeded"}:
            raise option.refusal(_INSTEAD[kind])
    return Dependencies(tuple(after), tuple(after_any), is_widened)
