"""Posts the notices of ended jobs, at least once each: a notice stays in the state until it is posted."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable
from itertools import count
from typing import NoReturn

import anyio

from bidwire_requester.state.entities import Job, Notice
from bidwire_requester.state.records import Notified
from bidwire_requester.store.context import StoreContext
from bidwire_shared.errors import InputError
from bidwire_shared.model.webhook import check_allowed
from bidwire_shared.protocol.views import Notification
from bidwire_shared.runtime.daemon_log import log
from bidwire_shared.runtime.threads import in_thread
from bidwire_shared.wire import clip

FIRST_PAUSE_S = 1.0
GIVE_UP_S = 24 * 3600.0
_LONGEST_PAUSE_S = 600.0
# For each owner, so that one's dead address holds up nobody else.
_POSTS_AT_ONCE = 4
# A server may answer a byte at a time.
_POST_S = 30.0


class Notifier:
    """`committed` returns once the journal has all that the state shows."""

    def __init__(self, context: StoreContext, committed: Callable[[], Awaitable[None]]) -> None:
        self._context, self._committed = context, committed
        self._woken = asyncio.Event()
        # The notices that are being sent, each with why its last try failed.
        self._sending: dict[str, str | None] = {}
        self._turns: defaultdict[str, anyio.Semaphore] = defaultdict(lambda: anyio.Semaphore(_POSTS_AT_ONCE))

    def wake(self) -> None:
        self._woken.set()

    def view(self, job: Job) -> Notification | None:
        if not job.notice or job.ended_at is None:
            return None
        if job.notice in self._context.state.notices:
            return Notification("sending", self._sending.get(job.notice))
        return Notification("failed", job.notice_error) if job.notice_error else Notification("sent")

    async def run(self) -> NoReturn:
        async with anyio.create_task_group() as tasks:
            while True:
                # The new ones are the last.
                for notice in reversed(self._context.state.notices.values()):
                    if notice.id in self._sending:
                        break
                    self._sending[notice.id] = None
                    tasks.start_soon(self._deliver, notice)
                await self._woken.wait()
                self._woken.clear()
        raise AssertionError("it runs until it is cancelled")

    async def _deliver(self, notice: Notice) -> None:
        # A new leader might undo an end that is not in the journal.
        await self._committed()
        if error := await self._try_until_settled(notice):
            log.warning("could not post a job's end", job=notice.job, error=error)
        await self._context.journal(Notified(notice.job, notice.id, clip(error)))
        del self._sending[notice.id]

    async def _try_until_settled(self, notice: Notice) -> str:
        """Why it was given up, if it was."""
        # It needs urllib3, which most clusters need never import.
        from bidwire_requester.server.webhook import Outcome, post

        try:
            hook = check_allowed(notice.url, self._context.config.allow_notify)
        except InputError as refusal:
            return refusal.message
        for tries in count():
            outcome = Outcome(f"{hook.origin} did not answer within {_POST_S:g}s", may_pass=True)
            async with self._turns[notice.owner]:
                with anyio.move_on_after(_POST_S):
                    outcome = await in_thread(post, hook, notice)
            if not outcome.may_pass or time.time() >= notice.ended_at + GIVE_UP_S:
                break
            self._sending[notice.id] = outcome.error
            await anyio.sleep(min(max(FIRST_PAUSE_S * 2 ** min(tries, 20), outcome.wait_s), _LONGEST_PAUSE_S))
        return outcome.error
