"""Chooses a Slurm script's job number, and finds a job by one. `slurm/runtime/numbers.py` has their form."""

import fcntl
import re
import time
from collections.abc import Sequence

from bidwire.client.job_queries import JobQueries
from bidwire.home.folder import home, private_folder
from bidwire.slurm.runtime.layout import SETTING
from bidwire.slurm.runtime.lists import array_indices
from bidwire.slurm.runtime.numbers import id_of, is_numbered, number_of
from bidwire_shared.errors import InputError
from bidwire_shared.model.units import quoted
from bidwire_shared.protocol.views import JobStatus, JobSummary

# Where no number can be continued, the seconds since this moment give one that no output file has yet.
_FIRST_MOMENT_S = 1_600_000_000
_REFERENCE = re.compile(r"([0-9]{1,10})(?:_([0-9]+|\[[^\]]+\]))?")


async def next_number(client: JobQueries, count: int, taken: int) -> int:
    """For a job of `count` tasks, each of which has a number. The cluster has refused the `taken` one."""
    for limit in 8, 1000:
        if ends := [_end(job) for job in await client.jobs(limit=limit) if is_numbered(job.id)]:
            if max(ends) > taken:
                return max(ends)
            break  # A removed job had it, and that job's files may have any of the next ones.
    return _fresh_number(count, taken + 1)


def _fresh_number(count: int, least: int) -> int:
    """Temporary clusters know nothing of each other, and their jobs write to the same folders."""
    with open(private_folder(home() / "slurm") / "next-number", "a+") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        file.seek(0)
        unused = int(text) if re.fullmatch("[0-9]{9}", text := file.read()) else 0
        number = max(unused, least, int(time.time()) - _FIRST_MOMENT_S)
        file.truncate(0)
        file.write(str(number + count))
    return number


def _end(job: JobSummary) -> int:
    return number_of(job.id) + sum(job.counts.values())


def indices_of(job: JobStatus) -> Sequence[int] | None:
    """Each task's array index, or None if the job is no array. Only its owner sees a script's indices."""
    if text := job.spec.env.get(SETTING + "ARRAY"):
        indices = array_indices(text)
        if len(indices) == job.spec.count:
            return indices
    return range(job.spec.count) if job.spec.count > 1 else None


async def find_job(client: JobQueries, text: str) -> tuple[JobStatus, list[int] | None]:
    """The job without its tasks, and those of them that `ID_3`, `ID_[1-4]` or an element's id names."""
    if re.fullmatch("[0-9a-f]{16}", text):
        return await client.status(text, limit=0), None
    unknown = InputError(f"Invalid job id specified: {quoted(text)}", "not_found")
    if not (found := _REFERENCE.fullmatch(text)) or int(found[1]) >= 2**33:
        raise unknown
    number = int(found[1])
    try:
        job = await client.status(id_of(number), limit=0)
    except InputError as error:
        if error.code != "not_found":
            raise
        around = (job for job in await client.jobs() if number_of(job.id) < number < _end(job))
        if found[2] or not (array := next(around, None)):
            raise unknown from None
        return await client.status(array.id, limit=0), [number - number_of(array.id) - 1]
    if not found[2]:
        return job, None
    wanted = set(array_indices(re.sub("%[0-9]+", "", found[2])))
    if not (places := [at for at, index in enumerate(indices_of(job) or ()) if index in wanted]):
        raise unknown
    return job, places
