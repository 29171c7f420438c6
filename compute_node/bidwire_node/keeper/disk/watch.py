"""Finds the attempts to stop: one past its disk limit or a volume's size, and one that is filling a disk.

A task without a limit is measured only when a disk's free space has fallen by a step.
"""

import os
import signal
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from bidwire_node.keeper.attempt import NEVER, Attempt, EndReason
from bidwire_node.keeper.disk.free_space import FASTEST, FreeSpace, SpareFile, watched_spaces
from bidwire_node.keeper.disk.meter import Limit, Measurement, Meter, Writers
from bidwire_node.keeper.disk.usage import Unit
from bidwire_node.keeper.layout import Layout
from bidwire_node.keeper.processes import tree
from bidwire_node.keeper.processes.io_counts import Written, ended_tasks_wrote, written_by
from bidwire_node.keeper.protocol import OUT_OF_DISK
from bidwire_shared.model.units import format_size
from bidwire_shared.wire import clip

# How long an ended task's last measurement may hold its exit back.
_LAST_LOOK_S = 10.0
_SOONEST_S = 0.001
_LATEST_S = 0.1
_LONGEST_REST_S = 10.0
_REST_PER_TASK_S = 0.02


@dataclass(slots=True)
class _Inquiry:
    """Asks who took the `fall` in a free space. `before` has each measurement's value from before that."""

    at: float
    fall: int
    low: bool
    before: dict[Measurement, int] = field(default_factory=dict)


class DiskWatch:
    """The supervisor calls `look` at `due_at`. `members` gives an attempt's processes, in any thread."""

    def __init__(
        self, layout: Layout, running: dict[int, Attempt], members: Callable[[Attempt], set[int]]
    ) -> None:
        self.due_at = NEVER
        self._running, self._members = running, members
        self._spaces = watched_spaces(layout.state)
        self._spare = SpareFile(layout.spare_file, self._spaces[0])
        self._watched = {os.path.realpath(space.path): space.key[0] for space in self._spaces}
        self._meters: dict[int, Meter] = {}
        self._inquiries: dict[FreeSpace, _Inquiry] = {}
        # Those that took most of the last fall that tasks caused.
        self._suspects: set[int] = set()
        self._paused: set[int] = set()
        self._resume_at = NEVER
        self._spare.keep()

    def is_tight(self) -> bool:
        for space in self._spaces:
            space.read()
        return any(space.tight for space in self._spaces)

    def drop_spare_if_full(self) -> None:
        """Not while a task that would take that room too is being found or stopped."""
        full = any(space.free < space.reserve // 2 for space in self._spaces[:2])
        writing = (attempt for attempt in self._running.values() if attempt.returncode is None)
        if full and not any(attempt.end_reason or self._inquiries for attempt in writing):
            self._spare.drop()

    def add(self, attempt: Attempt) -> None:
        if self.due_at == NEVER:
            # What was taken while no task ran is none of this one's doing.
            for space in self._spaces:
                space.restart()
        self.due_at = min(self.due_at, attempt.settle_at)

    def remove(self, attempt: Attempt) -> None:
        self._meters.pop(attempt.order.seq, None)

    def is_done_with(self, attempt: Attempt, now: float) -> bool:
        """Whether an attempt whose processes are gone has had its last look. If not, that is on its way."""
        if attempt.end_reason:
            return True
        if attempt.gone_at == NEVER:
            # A task may meet the full disk and fail before it was seen to fill it.
            if not (attempt.has_disk_limit or (attempt.returncode and self.is_tight())):
                return True
            attempt.gone_at = self.due_at = now
        return attempt.measured or now > attempt.gone_at + _LAST_LOOK_S

    def look(self, now: float) -> Iterator[tuple[Attempt, EndReason]]:
        self.due_at = NEVER
        attempts = [attempt for attempt in self._running.values() if not attempt.end_reason]
        for attempt in attempts:
            if attempt.has_disk_limit and (limit := self._past_limit(attempt, now)):
                yield attempt, _out_of_disk(limit)
        for space in self._spaces:
            space.read()
            if space.has_fallen:
                if space.tight:
                    self._pause_suspects(now)
                self._inquire(space, attempts, now)
            for attempt in self._fillers(space, attempts, now):
                # One that has finished well takes no more room, and its work stands.
                if attempt.returncode != 0:
                    yield attempt, _filling_disk(space.path, space.unit, self._use(attempt, space))
            if self._running:
                self.due_at = min(self.due_at, now + space.look_again_s)
        for attempt in attempts:
            if attempt.gone_at <= now and not self._inquiries:
                attempt.measured = not attempt.has_disk_limit or attempt.within_limit
        self._spare.keep()

    def _past_limit(self, attempt: Attempt, now: float) -> Limit | None:
        last, current = attempt.gone_at <= now, True
        for limit in self._meter(attempt).limits:
            # Less often while it is far from its limit, and on a node with many tasks.
            left = limit.size_bytes - limit.used_bytes
            rest_s = min(left / FASTEST["bytes"], _LONGEST_REST_S) + len(self._running) * _REST_PER_TASK_S
            for part in limit.parts:
                if last:
                    current &= self._refresh(part, attempt.gone_at, now)
                elif part.running or now >= (due_at := part.due_at + rest_s):
                    self._refresh(part, now, now, soonest_s=_LATEST_S)
                else:
                    self.due_at = min(self.due_at, due_at)
            if limit.used_bytes > limit.size_bytes:
                return limit
        attempt.within_limit = last and current
        return None

    def _refresh(self, part: Measurement, since: float, now: float, soonest_s: float = _SOONEST_S) -> bool:
        if not (current := part.refresh(since)):
            self.due_at = min(self.due_at, now + min(max((now - since) / 4, soonest_s), _LATEST_S))
        return current

    def _inquire(self, space: FreeSpace, attempts: list[Attempt], now: float) -> None:
        inquiry = _Inquiry(now, space.take_fall(), space.low)
        # One that is not answered yet is carried on: its measurements may predate its fall.
        earlier = self._inquiries.get(space)
        if earlier:
            inquiry.fall += earlier.fall
        for attempt in attempts:
            for part in self._meter(attempt).parts:
                known = earlier.before.get(part) if earlier else None
                inquiry.before[part] = part.noted[space.key] if known is None else known
        self._inquiries[space] = inquiry

    def _fillers(self, space: FreeSpace, attempts: list[Attempt], now: float) -> list[Attempt]:
        """Those that grew most, if the disk is low and tasks took at least half of its latest fall."""
        if not (inquiry := self._inquiries.get(space)):
            return []
        growth, answered = {}, True
        for attempt in attempts:
            seq, grown = attempt.order.seq, 0
            for part in self._meters[seq].parts if seq in self._meters else ():
                if part in inquiry.before:
                    answered &= self._refresh(part, inquiry.at, now)
                    part.noted[space.key] = part.value[space.key]
                    grown = max(grown, part.noted[space.key] - inquiry.before[part])
            growth[seq] = grown
        explained = 2 * sum(growth.values()) >= inquiry.fall
        # If it has fallen further, the answers may include some of that, so the next inquiry carries on.
        space.read()
        if (answered and not space.has_fallen) or (explained and inquiry.low):
            del self._inquiries[space]
        if not explained:
            return []
        most = max(growth.values())
        self._suspects = {seq for seq, grown in growth.items() if 2 * grown > most}
        return [a for a in attempts if a.order.seq in self._suspects] if inquiry.low and space.low else []

    def _pause_suspects(self, now: float) -> None:
        """A small disk's reserve can be gone in less time than a measurement takes."""
        if self._resume_at == NEVER:
            self._paused, self._resume_at = self._suspects, now + _LATEST_S
            self._signal_paused(signal.SIGSTOP)

    def resume(self, now: float) -> None:
        """Let the suspects go on, once they are judged. Those that were blamed have been killed by then."""
        if now >= self._resume_at or not self._inquiries:
            self._signal_paused(signal.SIGCONT)
            self._paused, self._resume_at = set(), NEVER
        self.due_at = min(self.due_at, self._resume_at)

    def _signal_paused(self, number: int) -> None:
        attempts = filter(None, map(self._running.get, self._paused))
        tree.send_signal((-attempt.pid for attempt in attempts if attempt.returncode is None), number)

    def _use(self, attempt: Attempt, space: FreeSpace) -> int:
        return max(part.value[space.key] for part in self._meter(attempt).parts)

    def _meter(self, attempt: Attempt) -> Meter:
        if not (meter := self._meters.get(attempt.order.seq)):
            meter = self._meters[attempt.order.seq] = Meter(
                attempt, lambda: self._members(attempt), lambda: self._writers(attempt), self._watched
            )
        return meter

    def _writers(self, attempt: Attempt) -> Writers:
        neighbours = [other for other in list(self._running.values()) if _may_share(attempt, other)]
        others = written_by(pid for other in neighbours for pid in self._members(other))
        # Last, so that a task which ends meanwhile counts twice rather than not at all.
        ended = ended_tasks_wrote().minus(attempt.written_before).minus(attempt.written)
        printed = Written(sum(log.size + log.lost for log in (attempt.stdout, attempt.stderr)))
        own = attempt.written.plus(written_by(self._members(attempt))).minus(printed)
        return Writers(own, others.plus(ended))


def _may_share(attempt: Attempt, other: Attempt) -> bool:
    return other is not attempt and any(
        f"{ours}/".startswith(f"{theirs}/") or f"{theirs}/".startswith(f"{ours}/")
        for ours in attempt.shared_folders
        for theirs in (*other.shared_folders, *other.own_folders)
    )


def _out_of_disk(limit: Limit) -> EndReason:
    where, flag = (
        (f" to its volume {limit.volume.request.name}", "--volume") if limit.volume else ("", "--disk")
    )
    error = (
        f"out of disk: the task wrote {format_size(limit.used_bytes)}{where}, and its limit is"
        f" {format_size(limit.size_bytes)}; raise it with {flag}"
    )
    return EndReason(exit_code=OUT_OF_DISK, error=error)


def _filling_disk(path: str, unit: Unit, used: int) -> EndReason:
    if unit == "bytes":
        what = (
            f"wrote {format_size(used)}; ask for what it needs with --disk, so that it gets a node with room"
        )
    else:
        what = f"made {used:,} files, and inodes are running out; have it write fewer"
    return EndReason(
        exit_code=OUT_OF_DISK, error=clip(f"out of disk: the task was filling the disk of {path}. It {what}")
    )
