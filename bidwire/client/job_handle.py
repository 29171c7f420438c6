"""The ways in which a call can name a job."""

from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from bidwire.client.arguments import checked_name
from bidwire_shared.protocol.views import JobSummary

AnyClient = TypeVar("AnyClient")


@dataclass(frozen=True)
class Handle(Generic[AnyClient]):
    """A job's handle. `never_fits` says why no known node or pool could ever take it, if so.

    `no_room` says why its results would have to wait on their nodes, if the cluster's store is full.
    """

    client: AnyClient = field(repr=False, compare=False)
    id: str
    never_fits: str | None = field(default=None, compare=False)
    no_room: str | None = field(default=None, compare=False)


JobRef = str | Handle[Any] | JobSummary


def name_of(job: JobRef) -> str:
    return job.id if isinstance(job, Handle | JobSummary) else checked_name("job", job)
