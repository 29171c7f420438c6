"""Finds the job, the node or the tasks that a client named."""

from collections import Counter

from bidwire_requester.state import ranges
from bidwire_requester.state.durable import State
from bidwire_requester.state.entities import Job
from bidwire_requester.state.ranges import Ranges
from bidwire_shared.errors import InputError
from bidwire_shared.model.units import plural, quoted
from bidwire_shared.protocol.api import TaskRanges

# Ids are filed under this many of their first letters, since one request may have thousands of prefixes.
_START = 2
# A shorter prefix would match some forgotten job by chance.
_SURE = 6


class Lookup:
    def __init__(self, state: State) -> None:
        self._state = state
        self._named: dict[tuple[str, str], dict[str, Job]] = {}
        self._name_counts: Counter[str] = Counter()
        self._by_start: dict[str, dict[str, Job]] = {}
        for job in state.jobs.values():
            self.add(job)

    def add(self, job: Job) -> None:
        self._by_start.setdefault(job.id[:_START], {})[job.id] = job
        if job.spec.name:
            self._named.setdefault((job.owner, job.spec.name), {})[job.id] = job
            self._name_counts[job.spec.name] += 1

    def remove(self, job_id: str) -> None:
        job = self._by_start[job_id[:_START]].pop(job_id)
        if job.spec.name:
            key = (job.owner, job.spec.name)
            del self._named[key][job.id]
            if not self._named[key]:
                del self._named[key]
            self._name_counts[job.spec.name] -= 1
            if not self._name_counts[job.spec.name]:
                del self._name_counts[job.spec.name]

    def job(self, client: str, text: str) -> Job:
        """The client's own by id, else their newest of that name, else anyone's by the start of its id."""
        jobs = self._state.jobs
        job, named = jobs.get(text), self._named.get((client, text))
        if job and (job.owner == client or not named):
            return job
        if named:
            return next(reversed(named.values()))
        # Another's job named `a1` is what was meant, and not the job whose id starts that way by chance.
        if len(text) < _SURE and text in self._name_counts:
            raise InputError(self._not_found(client, text), "not_found")
        near = self._by_start.get(text[:_START], ()) if len(text) >= _START else jobs
        matches = [job_id for job_id in near if job_id.startswith(text)] if text else []
        if len(matches) > 1:
            message = f"{quoted(text)} starts {len(matches):,} ids, such as {matches[0]} and {matches[1]}"
            raise InputError(f"{message}: give more of it", "ambiguous")
        if not matches:
            raise InputError(self._not_found(client, text), "not_found")
        return jobs[matches[0]]

    def _not_found(self, client: str, text: str) -> str:
        for job_id, gone in reversed(self._state.forgotten.items()) if text else ():
            if (gone.owner, gone.name) == (client, text) or (len(text) >= _SURE and job_id.startswith(text)):
                return f"job {job_id} is gone, with its logs and files: {gone.reason}"
        others = (next(reversed(jobs.values())) for (_, name), jobs in self._named.items() if name == text)
        if other := max(others, key=lambda job: job.order, default=None):
            return f"you have no job named {quoted(text)}, but {other.owner} has: use its id, {other.id}"
        return f"no job has the id or name {quoted(text)}: see `bidwire jobs`"

    def node(self, text: str) -> str:
        """The name of the node with this name, or else this id."""
        nodes = self._state.nodes
        if text in nodes:
            return text
        if name := next((name for name, node in nodes.items() if node.id == text), None):
            return name
        raise InputError(f"no node has the name {quoted(text)}: see `bidwire nodes`", "not_found")


def chosen_tasks(job: Job, tasks: TaskRanges) -> Ranges:
    count = job.count
    if tasks is None:
        return [(0, count)]
    chosen = ranges.merged(tasks)
    if chosen and chosen[-1][1] > count:
        message = f"job {job.id} has {plural(count, 'task')}, numbered from 0, so no task {chosen[-1][1] - 1}"
        raise InputError(message, "not_found")
    return chosen
