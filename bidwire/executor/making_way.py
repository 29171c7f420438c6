"""Says when workers should give their room back.

The cluster shares out room as tasks end. A worker with hours of calls before it never would, where a sweep
of the same calls would after each. So it ends between two calls, and its successor queues like any task.
"""

import asyncio
import contextlib
from collections.abc import Callable
from typing import NoReturn

from bidwire.client.async_client import AsyncClient
from bidwire_shared.errors import BidwireError
from bidwire_shared.protocol.owner_views import UserView

LOOK_S = 60.0
_LONGEST_PAUSE_S = 1800.0
# A worker stays for so many times as long as it took to load.
LEAST_USE = 10


async def watch_others(client: AsyncClient, by_gpu: bool, make_way: Callable[[int], bool]) -> NoReturn:
    """`make_way` asks up to so many workers to go, and gives whether any will."""
    pause_s = LOOK_S
    while True:
        await asyncio.sleep(pause_s)
        with contextlib.suppress(BidwireError):
            tasks = tasks_owed(await client.users(), client.identity, by_gpu)
            # Their tasks may wait for something else than our room.
            pause_s = min(2 * pause_s, _LONGEST_PAUSE_S) if make_way(tasks) else LOOK_S


def tasks_owed(users: list[UserView], caller: str, by_gpu: bool) -> int:
    """How many tasks wait whose owners hold less than the caller, for their weight."""
    held = {
        user.owner: (user.held.gpu_milli if by_gpu else user.held.cpu_milli) / user.weight for user in users
    }
    return sum(user.queued for user in users if held[user.owner] < held.get(caller, 0))
