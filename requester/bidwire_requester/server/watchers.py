"""Lets a request wait until a job changes."""

import asyncio
import contextlib
import time
from collections.abc import Iterable, Iterator

from bidwire_requester.state.entities import Job


class Watchers:
    def __init__(self) -> None:
        self._by_job: dict[str, set[asyncio.Event]] = {}

    def notify(self, jobs: Iterable[str]) -> None:
        """Wake the requests that wait on these jobs."""
        for job in jobs if self._by_job else ():
            for changed in self._by_job.get(job, ()):
                changed.set()

    @contextlib.contextmanager
    def watching(self, jobs: list[Job], deadline: float) -> Iterator[asyncio.Event]:
        """The event is set when one of the jobs changes, or at the deadline."""
        changed, ids = asyncio.Event(), {job.id for job in jobs}
        for job in ids:
            self._by_job.setdefault(job, set()).add(changed)
        timer = asyncio.get_running_loop().call_later(max(deadline - time.monotonic(), 0.001), changed.set)
        try:
            yield changed
        finally:
            timer.cancel()
            for job in ids:
                self._by_job[job].discard(changed)
                if not self._by_job[job]:
                    del self._by_job[job]
