"""Decides which stored files may go, and in which order. Only a setting lets an unfetched result go."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Literal, NamedTuple

from bidwire_requester.config.settings import Config
from bidwire_requester.kinds import kind_of
from bidwire_requester.retention.fairness import from_largest_owners
from bidwire_requester.state.durable import State
from bidwire_requester.state.entities import Job
from bidwire_requester.state.job_inputs import accepted_attempt
from bidwire_shared.model.units import format_duration, format_size
from bidwire_shared.protocol.transfer import Result

# How long an upload waits for the job that it was made for, and an interrupted transfer for its sender.
GRACE_S = 3600.0
NOBODY = "(nobody)"
FOR_ROOM = "it had been fetched, and the store needed the room"


class StoredFile(NamedTuple):
    """A `result`, or else the upload `sha256` for the jobs of its `owners`. `at` is when it was last sent."""

    key: str
    size_bytes: int
    at: float
    result: Result | None
    sha256: str = ""
    owners: tuple[str, ...] = ()


class Standing(NamedTuple):
    """`needed_until` is when anybody last had a use for the file, and infinite while they still do."""

    owner: str
    job: Job | None
    kind: Literal["unfetched", "fetched", "upload", "garbage"]
    needed_until: float

    @property
    def may_go(self) -> bool:
        return self.kind != "unfetched" and self.needed_until < math.inf


def uploads_of(job: Job) -> list[str]:
    return job.spec.upload_hashes


def _saver_of(save: Result) -> tuple[str, int, int, int]:
    return save.job, save.index, save.number, save.rank


class FileRules:
    """Judges files by the state as it is now. Make a new one after a job has been submitted.

    `stored` has the files that are known to be in the store.
    """

    def __init__(self, state: State, now: float, stored: Iterable[StoredFile]) -> None:
        self._state, self._now = state, now
        self._newest_saves: dict[tuple[str, int, int, int], int] = {}
        for save in (file.result for file in stored if file.result and file.result.save):
            self._newest_saves[_saver_of(save)] = max(save.save, self._newest_saves.get(_saver_of(save), 0))
        self._users: defaultdict[str, list[Job]] = defaultdict(list)
        for job in state.jobs.values():
            for sha256 in uploads_of(job):
                self._users[sha256].append(job)
        producers = filter(None, map(state.jobs.get, state.readers))
        self._being_read = {job.id for job in producers if state.unfinished_reader(job)}

    def users(self, owners: tuple[str, ...], sha256: str) -> list[Job]:
        """The jobs that an upload serves. Anyone else's job that names its hash does not count."""
        return [job for job in self._users.get(sha256, ()) if job.owner in owners]

    def standing(self, file: StoredFile) -> Standing:
        if not file.result:
            return self._of_upload(file)
        return (self._of_save if file.result.save else self._of_result)(file, file.result)

    def _of_save(self, file: StoredFile, result: Result) -> Standing:
        job = self._state.jobs.get(result.job)
        if not job or not (task := job.tasks.get(result.index)):
            return Standing(job.owner if job else NOBODY, job, "garbage", 0)
        is_given_up = result.save < self._newest_saves.get(_saver_of(result), 0)
        if task.may_save(result.number, result.save) and (not is_given_up or self._now < file.at + GRACE_S):
            # Its node may yet report it: after an outage of any length, and just as it would be removed.
            return Standing(job.owner, job, "unfetched", math.inf)
        if not task.checkpoint or task.checkpoint.removed or not task.is_current(result.number, result.save):
            return Standing(job.owner, job, "garbage", 0)
        if task.needs_checkpoint:
            return Standing(job.owner, job, "unfetched", max(file.at, job.ended_at or math.inf))
        return Standing(job.owner, job, "fetched", max(file.at, job.ended_at or 0))

    def _of_result(self, file: StoredFile, result: Result) -> Standing:
        job = self._state.jobs.get(result.job)
        attempt = job and job.part(result.index, result.number, result.rank)
        # Without an attempt, it is a service's old result that was fetched, or its job is gone.
        if not job or not attempt or attempt.result_removed:
            return Standing(job.owner if job else NOBODY, job, "garbage", 0)
        if job.id in self._being_read and job.whole(attempt) is accepted_attempt(job, result.index):
            return Standing(job.owner, job, "fetched" if attempt.fetched else "unfetched", math.inf)
        if attempt.fetched:
            return Standing(job.owner, job, "fetched", max(file.at, job.ended_at or 0))
        ended_at = file.at if kind_of(job.spec).restarts else job.ended_at or math.inf
        return Standing(job.owner, job, "unfetched", max(file.at, ended_at))

    def _of_upload(self, file: StoredFile) -> Standing:
        users = self.users(file.owners, file.sha256)
        last_end = max((job.ended_at or math.inf for job in users), default=0)
        awaits_job = last_end < file.at and self._now < file.at + GRACE_S
        job = users[-1] if users else None
        owner = job.owner if job else file.owners[0]
        return Standing(owner, job, "upload", math.inf if awaits_job else max(file.at, last_end))

    def with_parts(
        self, parts: Mapping[StoredFile, Collection[str]], size_of: Callable[[str], int], spared: set[str]
    ) -> list[StoredFile]:
        """The files, with each part that is not `spared` counted once: for the file that would go last.

        So removing what `to_free` gives frees just the sum of their sizes.
        """

        def staying_power(file: StoredFile) -> tuple[bool, bool, float, str]:
            standing = self.standing(file)
            return not standing.may_go, standing.kind != "garbage", file.at, file.key

        counted, grown = set(spared), {}
        for file in sorted((file for file in parts if parts[file]), key=staying_power, reverse=True):
            own = set(parts[file]) - counted
            counted |= own
            grown[file] = file._replace(size_bytes=file.size_bytes + sum(map(size_of, own)))
        return [grown.get(file, file) for file in parts]

    def expired(self, files: Iterable[StoredFile], config: Config) -> dict[StoredFile, str]:
        """Those that are past a time that the cluster's owner has set, each with the reason."""
        found = {}
        for file in files:
            standing = self.standing(file)
            idle_s = self._now - standing.needed_until
            if standing.kind == "garbage":
                found[file] = ""
            elif standing.kind != "upload" and idle_s > config.keep_unfetched_s:
                limit = format_duration(config.keep_unfetched_s)
                found[file] = f"the cluster keeps results for {limit}, fetched or not (keep_unfetched_for)"
            elif standing.may_go and idle_s > config.keep_files_s:
                limit = format_duration(config.keep_files_s)
                found[file] = f"the cluster keeps fetched results for {limit} (keep_files_for)"
        return found

    def to_free(self, files: Iterable[StoredFile], wanted_bytes: int) -> list[StoredFile]:
        """Enough to free so much, or all that may go: each time the oldest of the owner who holds most."""
        staying: Counter[str] = Counter()
        garbage, spare = [], []
        for file in sorted(files, key=lambda file: (file.at, file.key)):
            standing = self.standing(file)
            if standing.kind == "garbage":
                garbage.append(file)
                wanted_bytes -= file.size_bytes
            elif standing.may_go:
                spare.append((standing.owner, file.size_bytes, file))
            else:
                staying[standing.owner] += file.size_bytes
        return [*garbage, *from_largest_owners(spare, wanted_bytes, staying)]

    def holders(self, files: Iterable[StoredFile]) -> str:
        """Who has most of what cannot go, in words. Empty if nobody has any."""
        held: Counter[tuple[str, str]] = Counter()
        for file in files:
            if not (standing := self.standing(file)).may_go:
                what = "unfetched results" if file.result else "uploads in use"
                what = "checkpoints" if file.result and file.result.save else what
                held[standing.owner, what] += file.size_bytes
        return ", ".join(
            f"{who} has {format_size(size)} of {what}" for (who, what), size in held.most_common(3)
        )
