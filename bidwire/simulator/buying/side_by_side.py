"""Runs searches in processes of their own, where that is safe, and otherwise one after another."""

import contextlib
import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable, Sequence
from functools import partial
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import TypeVar

from bidwire_shared.errors import BidwireError, ClusterError

Result = TypeVar("Result")
# A search tells how far it is.
Report = Callable[[float], None]


def side_by_side(
    searches: Sequence[Callable[[Report], Result]], report: Callable[[int, float], None]
) -> list[Result]:
    """`report` is called in this process, with a search's place and what it has told."""
    # A fresh process would import the caller's main module again, and a fork copies other threads' locks.
    can_fork = sys.platform == "linux" and threading.active_count() == 1
    if len(searches) == 1 or not can_fork or multiprocessing.current_process().daemon:
        return [search(partial(report, place)) for place, search in enumerate(searches)]
    context, waiting = multiprocessing.get_context("fork"), list(enumerate(searches))
    running: dict[Connection, tuple[int, BaseProcess]] = {}
    results: dict[int, Result] = {}
    try:
        while waiting or running:
            # One more than there are cores, so that three searches on two do not leave one idle.
            while waiting and len(running) <= len(os.sched_getaffinity(0)):
                (place, search), (ours, theirs) = waiting.pop(0), context.Pipe(duplex=False)
                with theirs:
                    child = context.Process(target=_serve, args=(search, theirs, [ours, *running]))
                    child.start()
                    running[ours] = place, child
            ready = wait(list(running))
            for pipe in [pipe for pipe in running if pipe in ready]:
                if isinstance(message := _receive(pipe), float):
                    report(running[pipe][0], message)
                else:
                    place, ended = running.pop(pipe)
                    results[place] = message  # type: ignore[assignment]
                    _end(pipe, ended)
    finally:
        for pipe, (_, process) in running.items():
            _end(pipe, process)
    return [results[place] for place in range(len(searches))]


def _serve(search: Callable[[Report], object], pipe: Connection, inherited: list[Connection]) -> None:
    """Once the parent is gone nobody has the pipe's other end, and so the next report ends the search."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    for other in inherited:
        other.close()
    with contextlib.suppress(BrokenPipeError):
        try:
            pipe.send(search(lambda done: pipe.send(float(done))))
        except BidwireError as error:
            pipe.send(error)


def _receive(pipe: Connection) -> object:
    try:
        message = pipe.recv()
    except EOFError:
        raise ClusterError(
            "a search died, perhaps for lack of memory: give fewer candidates at once"
        ) from None
    if isinstance(message, BidwireError):
        raise message
    return message


def _end(pipe: Connection, process: BaseProcess) -> None:
    process.kill()
    process.join()
    pipe.close()
