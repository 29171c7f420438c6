"""A job's handle in an asyncio program: the client's calls, with the job filled in."""

import os
from collections.abc import AsyncGenerator
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from bidwire.client.arguments import Tasks
from bidwire.client.log_reader import Attempt, LogPiece
from bidwire_shared.protocol.views import Change, Explanation, JobStatus

if TYPE_CHECKING:
    from bidwire.client.async_client import AsyncClient

RESULTS = "results"

Folder = str | os.PathLike[str]


@dataclass(frozen=True)
class AsyncJob:
    """A job's handle. `never_fits` says why no known node or pool could ever take it, if so.

    `no_room` says why its results would have to wait on their nodes, if the cluster's store is full.
    """

    client: "AsyncClient" = field(repr=False, compare=False)
    id: str
    never_fits: str | None = field(default=None, compare=False)
    no_room: str | None = field(default=None, compare=False)

    async def status(self, *, tasks: Tasks = None, limit: int | None = None) -> JobStatus:
        return await self.client.status(self, tasks=tasks, limit=limit)

    async def wait(self, timeout: float | None = None, *, tasks: Tasks = None) -> JobStatus:
        return await self.client.wait(self, timeout, tasks=tasks)

    def watch(self, *, tasks: Tasks = None, limit: int | None = None) -> AsyncGenerator[JobStatus, None]:
        return self.client.watch(self, tasks=tasks, limit=limit)

    def logs(
        self, *, task: int | None = None, attempt: Attempt = None, follow: bool = False
    ) -> AsyncGenerator[LogPiece, None]:
        return self.client.logs(self, task=task, attempt=attempt, follow=follow)

    async def stdout(self, task: int = 0) -> bytes:
        return await self.client.stdout(self, task)

    async def get(
        self,
        folder: Folder = RESULTS,
        *,
        tasks: Tasks = None,
        attempt: int | None = None,
        force: bool = False,
    ) -> list[Path]:
        return await self.client.get(self, folder, tasks=tasks, attempt=attempt, force=force)

    async def cancel(self, *, tasks: Tasks = None) -> Change:
        return await self.client.cancel(self, tasks=tasks)

    async def rm(self) -> None:
        await self.client.rm(self)

    async def retry(self, *, tasks: Tasks = None) -> Change:
        return await self.client.retry(self, tasks=tasks)

    async def scale(self, count: int) -> Change:
        return await self.client.scale(self, count)

    async def why(self, *, node: str | None = None) -> Explanation:
        return await self.client.why(self, node=node)
