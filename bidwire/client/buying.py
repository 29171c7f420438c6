"""`plan` for Python programs. It is slow to import the simulator, so only a call does."""

import asyncio
import os
import threading
import warnings
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING

from bidwire.client.channel import Channel
from bidwire.jobfile.values import duration, inside
from bidwire_shared.errors import InputError
from bidwire_shared.protocol import api
from bidwire_shared.protocol.history_views import ClusterHistory, Purchase

if TYPE_CHECKING:
    from bidwire.simulator.buying.trial import Goal
    from bidwire.simulator.workload import Workload

File = str | os.PathLike[str]
Duration = str | timedelta
OnProgress = Callable[[int, int, str], None]


def plan(
    *,
    nodes: File,
    jobs: File,
    candidates: File,
    max_wait: Duration | None = None,
    percentile: float = 100,
    seed: int = 0,
    on_progress: OnProgress | None = None,
) -> list[Purchase]:
    """How many of each candidate to add to the nodes. It needs no cluster. `max_wait` makes the run timed."""
    from bidwire.simulator.workload import from_files

    goal = _goal(max_wait, percentile)
    workload = from_files(Path(nodes), Path(jobs), timed=max_wait is not None)
    return _purchases(workload, candidates, goal, seed, on_progress or (lambda *_: None))


class BuyingCalls:
    """A part of `AsyncClient`."""

    _channel: Channel

    async def plan(
        self,
        *,
        candidates: File,
        history: Duration | None = None,
        nodes: File | None = None,
        jobs: File | None = None,
        max_wait: Duration | None = None,
        percentile: float = 100,
        seed: int = 0,
        on_progress: OnProgress | None = None,
    ) -> list[Purchase]:
        """As `bidwire.plan`, or for the cluster's nodes and its `history`, of which a gap gives a warning.

        The search runs on a thread of its own, which also calls `on_progress`.
        """
        from bidwire.simulator.history import from_history
        from bidwire.simulator.workload import from_files

        goal, is_over = _goal(max_wait, percentile), threading.Event()
        if history is not None and nodes is None and jobs is None:
            past = await read_history(self, _seconds("history", history))
            workload = await asyncio.to_thread(from_history, past)
        elif history is None and nodes is not None and jobs is not None:
            workload = await asyncio.to_thread(from_files, Path(nodes), Path(jobs), max_wait is not None)
        else:
            raise InputError("give either `history`, or both `nodes` and `jobs`")
        for note in workload.notes:
            warnings.warn(note, stacklevel=2)

        def progress(done: int, total: int, text: str) -> None:
            if is_over.is_set():
                raise asyncio.CancelledError
            if on_progress:
                on_progress(done, total, text)

        try:
            return await asyncio.to_thread(_purchases, workload, candidates, goal, seed, progress)
        finally:
            is_over.set()


async def read_history(client: BuyingCalls, span_s: float) -> ClusterHistory:
    return await client._channel.ask(api.GetHistory(span_s), ClusterHistory, wait_s=api.MAX_WAIT_S)


def _seconds(name: str, value: Duration) -> float:
    with inside(f"`{name}`"):
        return duration(value)


def _goal(max_wait: Duration | None, percentile: float) -> "Goal":
    from bidwire.simulator.buying.trial import Goal

    return Goal.checked(0 if max_wait is None else _seconds("max_wait", max_wait), percentile)


def _purchases(
    workload: "Workload", candidates: File, goal: "Goal", seed: int, progress: OnProgress
) -> list[Purchase]:
    from bidwire.simulator.buying.candidates import read_candidates
    from bidwire.simulator.buying.search import search

    offers = read_candidates(Path(candidates), workload.nodes)
    return [finding.purchase for finding in search(workload, offers, goal, seed, progress)]
