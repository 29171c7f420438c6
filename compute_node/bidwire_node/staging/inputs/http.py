"""An input that is downloaded over HTTP or HTTPS, from where `--allow-url` allows."""

from pathlib import Path

import anyio

from bidwire_node.staging.access_rules import AccessRules
from bidwire_node.staging.cache import IsCached
from bidwire_node.staging.inputs.target import Target
from bidwire_shared.model.job import Input
from bidwire_shared.runtime.threads import in_thread

PAUSES_S = (0.5, 2.0, 5.0)


def check_job(rules: AccessRules, item: Input, unfinished: bool) -> float:
    rules.urls.check(item.source, unfinished)
    return rules.surcharge(_cached_as(rules, item))


async def fetch(rules: AccessRules, job: str, item: Input, target: Target) -> None:
    # Most agents never download, and start sooner without urllib3.
    from bidwire_node.staging.inputs.download import Download
    from bidwire_node.staging.inputs.http_get import Passing

    rules.urls.check(item.source)

    async def persist(path: Path, is_cached: IsCached) -> str | None:
        download, failures = Download(rules.urls, item, path, is_cached), 0
        while True:
            before = download.furthest
            try:
                return await in_thread(download.attempt)
            except Passing:
                if download.furthest > before:
                    failures = 0
                if failures == len(PAUSES_S):
                    raise
            await anyio.sleep(PAUSES_S[failures])
            failures += 1

    await rules.cache.use(rules.owner, _cached_as(rules, item), persist, target.copy, fixed=bool(item.sha256))


def _cached_as(rules: AccessRules, item: Input) -> str:
    """A hit by checksum asks no server, so it is only for the owner who has shown that they may fetch it."""
    return f"download {rules.owner} {item.sha256}" if item.sha256 else item.source
