"""What only the node knows about a job, as the bidding decisions take it."""

from bidwire_shared.model.job import JobSpec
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


def has_own_interpreter(spec: JobSpec) -> bool:
    """Whether the command is a script with a #! line, which has to be written to a file."""
    return spec.shell and spec.command[0].startswith("#!")


def is_staged(spec: JobSpec) -> bool:
    """Whether its tasks need work of the agent's before or after they run. A plain task needs none."""
    return bool(
        spec.inputs or spec.outputs or spec.verify or spec.engine != "process" or has_own_interpreter(spec)
    )
