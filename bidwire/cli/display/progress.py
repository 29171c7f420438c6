"""The progress bar of `run` and `wait`."""

import time
from collections import Counter
from collections.abc import Iterable

from bidwire.cli.display.output import describe_counts
from bidwire.terminal import progress_line
from bidwire_shared.model.job import ENDED_STATES
from bidwire_shared.model.units import format_duration
from bidwire_shared.protocol.views import JobSummary


class Progress:
    """Counts tasks on the terminal's last line, until its `with` block ends."""

    def __enter__(self) -> "Progress":
        self._started = time.monotonic()
        return self

    def __exit__(self, *_: object) -> None:
        progress_line.remove()

    def show(self, jobs: Iterable[JobSummary]) -> None:
        counts: Counter[str] = Counter()
        for job in jobs:
            counts.update(job.counts)
        ended, total = sum(counts[state] for state in ENDED_STATES), counts.total()
        notable = describe_counts({state: counts[state] for state in ("running", "failed", "cancelled")})
        elapsed = format_duration(round(time.monotonic() - self._started))
        progress_line.show(ended, total, f"{ended:,}/{total:,}  {elapsed}  {notable}".rstrip())
