"""The storages from which a task's inputs come."""

from typing import Protocol

from bidwire_node.staging.access_rules import AccessRules
from bidwire_node.staging.inputs import http, inline, job, local, s3, upload
from bidwire_node.staging.inputs.target import Target
from bidwire_shared.model.job import Input


class Fetcher(Protocol):
    """A module. Its failures are a `BidwireError` or an `OSError`."""

    def check_job(self, rules: AccessRules, item: Input, unfinished: bool) -> float:
        """The surcharge, or an `InputError` to decline. An `unfinished` source was cut at a placeholder."""

    async def fetch(self, rules: AccessRules, job: str, item: Input, target: Target) -> None:
        """Put the input in the task's folder."""


STORAGES: dict[str, Fetcher] = {
    "inline": inline,
    "upload": upload,
    "local": local,
    "http": http,
    "s3": s3,
    "job": job,
}
