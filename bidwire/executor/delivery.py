"""Settles futures and prints workers' output, on a thread of its own.

Unpickling, callbacks and printing can take any time, and the loop must go on telling workers that it lives.
"""

import contextlib
import logging
import sys
import threading
from collections.abc import Callable
from functools import partial
from queue import SimpleQueue

from bidwire.executor.backlog import Call, cancel
from bidwire.executor.errors import copy_of
from bidwire.executor.pickling import unpickled
from bidwire.executor.remote.calls import Outcome
from bidwire_shared.errors import ClusterError


class Delivery:
    def __init__(self) -> None:
        self._steps: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self.thread = threading.Thread(target=self._run, name="bidwire-executor-results", daemon=True)

    def finish(self, calls: list[Call], outcomes: list[Outcome], worker: str) -> None:
        self._steps.put(partial(_finish, calls, outcomes, worker))

    def fail(self, calls: list[Call], error: ClusterError) -> None:
        self._steps.put(partial(_fail, calls, error))

    def cancel(self, calls: list[Call]) -> None:
        self._steps.put(partial(cancel, calls))

    def show(self, stream: str, text: str) -> None:
        self._steps.put(partial(_show, stream, text))

    def close(self) -> None:
        self._steps.put(None)

    def _run(self) -> None:
        while step := self._steps.get():
            step()
            del step  # It may hold a large result.


def _finish(calls: list[Call], outcomes: list[Outcome], worker: str) -> None:
    for call, outcome in zip(calls, outcomes, strict=True):
        _settle(call, *unpickled(outcome, worker))


def _fail(calls: list[Call], error: ClusterError) -> None:
    for call in calls:
        if call.future.running() or call.future.set_running_or_notify_cancel():
            _settle(call, None, copy_of(error))


def _settle(call: Call, value: object, error: BaseException | None) -> None:
    try:
        if error is None:
            call.future.set_result(value)
        else:
            call.future.set_exception(error)
    except BaseException:  # Such as a callback's SystemExit, which must not cost the other calls theirs.
        logging.getLogger("bidwire").exception("bidwire: a future's callback failed")


def _show(stream: str, text: str) -> None:
    # The file may be closed or missing, or lack a character.
    with contextlib.suppress(Exception):
        file = getattr(sys, stream)
        file.write(text)
        file.flush()
