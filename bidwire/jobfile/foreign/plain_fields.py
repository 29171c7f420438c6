"""Checks the values that pass into a job as they are, while their lines are still known."""

from typing import Any

from bidwire.jobfile.fields import read_fields
from bidwire.jobfile.foreign.given import Given
from bidwire.jobfile.foreign.unsupported import Unsupported, required
from bidwire.manifests.field import Field
from bidwire_shared.errors import InputError
from bidwire_shared.model.job import JobSpec
from bidwire_shared.model.job_check import check_job


def plain_fields(given: Given, unsupported: Unsupported, **fields: Field) -> dict[str, str]:
    """Each text by its job-file key. One that the caller overrides is not looked at."""
    found = {}
    for key, field in fields.items():
        if key in given.settings:
            continue
        with unsupported.part():
            if text := required(field) if key == "image" else field.text():
                try:
                    _check(key, text)
                except InputError as error:
                    raise field.error(str(error).removeprefix(f"{key}: ")) from None
                found[key] = text
    return found


def _check(key: str, text: str) -> None:
    read_fields({key: text}, "")
    if key in ("image", "workdir"):
        container: dict[str, Any] = {"engine": "container", "image": "any", key: text.strip()}
        check_job(JobSpec(**container))
