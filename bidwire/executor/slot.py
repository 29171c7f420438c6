"""What the pool knows of one worker."""

import asyncio
import math
from dataclasses import dataclass
from typing import Literal

from bidwire.client.async_client import AsyncJob


@dataclass(eq=False)
class Slot:
    """One worker, from before its job is submitted until that has ended.

    `wake` is set while it is idle. From `may_go_at` it can be asked to make way, and then `is_going`.
    """

    phase: Literal["queued", "starting", "ready", "leaving"] = "queued"
    task: asyncio.Task[None] | None = None
    job: AsyncJob | None = None
    wake: asyncio.Future[None] | None = None
    may_go_at: float = math.inf
    is_going: bool = False
