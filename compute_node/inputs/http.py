"""An input that is downloaded over HTTP or HTTPS, from where `--allow-url` allows."""

from pathlib import Path

import anyio

from compute_node.input_cache import IsCached
from compute_node.inputs.target import Target
from compute_node.reach import Reach
from shared.job import Input
from shared.threads import in_thread

PAUSES_S = (0.5, 2.0, 5.0)


def is_offered(reach: Reach) -> bool:
    return reach.urls.any_http


def appraise(reach: Reach, item: Input, unfinished: bool) -> float:
    reach.urls.check(item.source, unfinished)
    return reach.surcharge(item.sha256 or item.source)


async def fetch(reach: Reach, job: str, item: Input, target: Target) -> None:
    # Most agents never download, and start sooner without `http.client`.
    from compute_node.download import Download
    from compute_node.http_get import Passing

    reach.urls.check(item.source)

    async def persist(path: Path, is_cached: IsCached) -> str | None:
        download, failures = Download(reach.urls, item, path, is_cached), 0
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

    await reach.cache.use(item.sha256 or item.source, persist, target.copy, fixed=bool(item.sha256))
