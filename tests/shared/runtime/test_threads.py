import asyncio
import threading

import pytest

from bidwire_shared.runtime.threads import briefly, checkpoint, in_thread

pytestmark = pytest.mark.anyio


async def test_a_thread_whose_work_was_cancelled_does_the_next_work():
    began, stopped = threading.Event(), []

    def endless():
        stopped.append(threading.current_thread())
        began.set()
        while True:
            checkpoint()

    working = asyncio.create_task(in_thread(endless))
    await asyncio.to_thread(began.wait)
    working.cancel()
    await asyncio.wait([working])
    assert await in_thread(lambda: checkpoint() or threading.current_thread()) is stopped[0]


async def test_work_that_hangs_holds_up_no_other():
    everyone = threading.Barrier(20, timeout=30)
    assert sorted(await asyncio.gather(*(in_thread(everyone.wait) for _ in range(20)))) == list(range(20))


async def test_brief_work_stays_on_the_loop_and_long_work_leaves_it():
    loop = threading.current_thread()

    def long_on_the_loop():
        while threading.current_thread() is loop:
            checkpoint()
        return "done"

    assert await briefly(threading.current_thread) is loop
    assert await briefly(long_on_the_loop) == "done"
    checkpoint()
