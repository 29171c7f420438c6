"""The calls that wait for a worker."""

from concurrent.futures import Future, ThreadPoolExecutor

import pytest

from bidwire.executor.backlog import MAX_WAITING_BYTES, Backlog, Call
from tests.cluster import PATIENCE_S


def call(size):
    return Call(Future(), b"", b"", size)


def test_a_full_backlog_holds_up_its_caller_until_a_call_is_taken_or_it_closes():
    backlog, large = Backlog(), call(MAX_WAITING_BYTES + 1)
    backlog.add(large)
    with ThreadPoolExecutor(1) as caller:
        second, third = (caller.submit(backlog.add, call(MAX_WAITING_BYTES + 1)) for _ in range(2))
        with pytest.raises(TimeoutError):
            second.result(0.05)
        assert backlog.take(10) == [large]
        second.result(PATIENCE_S)
        backlog.close(cancelling=False)
        with pytest.raises(RuntimeError, match="after shutdown"):
            third.result(PATIENCE_S)
