"""What only the node knows about a job, as the bidding decisions take it."""

from bidwire_shared.wire import Wire


class CheckResult(Wire):
    """A reason to `decline`, or a `surcharge` on the price of each task.

    A decline `for_good` will not change for this job while this agent runs. Its `cause` is one word,
    for metrics.
    """

    decline: str | None = None
    for_good: bool = False
    surcharge: float = 0.0
    cause: str = "other"


ACCEPTED = CheckResult()
