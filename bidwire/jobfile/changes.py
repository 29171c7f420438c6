"""The fields that `update` and `retry` can change in a job."""

from collections.abc import Mapping

from msgspec.structs import replace

from bidwire.jobfile.fields import FIELDS, Settings
from bidwire.jobfile.job import read_keywords
from bidwire_shared.errors import InputError
from bidwire_shared.model.job import JobSpec
from bidwire_shared.model.job_update import JobUpdate

UPDATABLE = {key: field for key, field in FIELDS.items() if field.target in JobUpdate.__struct_fields__}


def read_changes(fields: Mapping[str, object]) -> Settings:
    if fixed := next((key for key in fields if key in FIELDS and key not in UPDATABLE), None):
        raise InputError(f"a job's {fixed} cannot change: `bidwire rerun` submits it again with another")
    return read_keywords(fields)


def job_update(spec: JobSpec, settings: Settings) -> JobUpdate:
    """The resources that `settings` does not name stay as they are in `spec`."""
    if "resources" in settings:
        settings = settings | {"resources": replace(spec.resources, **settings["resources"])}
    return JobUpdate(**settings)
