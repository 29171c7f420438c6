"""What can change in a job that has been submitted."""

from typing import Annotated, Any

from msgspec import UNSET, Meta, UnsetType
from msgspec.structs import asdict, replace

from bidwire_shared.model.job import MAX_RETRIES, MAX_TASKS, JobSpec
from bidwire_shared.model.resources import Resources
from bidwire_shared.wire import Seconds, Wire


class JobUpdate(Wire):
    """Fields of `JobSpec`. Those that are unset stay as they are."""

    timeout_s: Seconds | UnsetType | None = UNSET
    queue_timeout_s: Seconds | UnsetType | None = UNSET
    priority: Annotated[int, Meta(ge=-(10**9), le=10**9)] | UnsetType = UNSET
    resources: Resources | UnsetType = UNSET
    select: str | UnsetType = UNSET
    retries: Annotated[int, Meta(ge=0, le=MAX_RETRIES)] | UnsetType = UNSET
    max_running: Annotated[int, Meta(ge=1, le=MAX_TASKS)] | UnsetType | None = UNSET
    start_at: Seconds | UnsetType | None = UNSET
    cron: Annotated[str, Meta(max_length=512)] | UnsetType = UNSET
    preemptible: bool | UnsetType = UNSET

    def differences(self, spec: JobSpec) -> dict[str, Any]:
        given = ((name, value) for name, value in asdict(self).items() if value is not UNSET)
        return {name: value for name, value in given if value != getattr(spec, name)}

    def applied_to(self, spec: JobSpec) -> JobSpec:
        return replace(spec, **self.differences(spec))
