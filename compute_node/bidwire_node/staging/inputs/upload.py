"""An input that the caller stored in the cluster, named by its hash."""

from pathlib import Path

from bidwire_node.staging.access_rules import AccessRules
from bidwire_node.staging.cache import IsCached
from bidwire_node.staging.inputs.target import Target
from bidwire_shared.model.job import Input
from bidwire_shared.protocol.transfer import Upload


def check_job(rules: AccessRules, item: Input, unfinished: bool) -> float:
    return rules.surcharge(_cached_as(rules, item))


async def fetch(rules: AccessRules, job: str, item: Input, target: Target) -> None:
    async def receive(path: Path, _: IsCached) -> str:
        await rules.link.receive(Upload(job, item.sha256), path)
        return item.sha256

    await rules.cache.use(rules.owner, _cached_as(rules, item), receive, target.copy, fixed=True)


def _cached_as(rules: AccessRules, item: Input) -> str:
    return f"upload {rules.owner} {item.sha256}"
