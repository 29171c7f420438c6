"""Decides from a series of looks at a checkpoint folder when its writer is between two saves. Does no I/O.

Nothing that a script does says that it has finished: it may be between two files. So the folder has to stand
still for a while. A script that never pauses for so long is taken to be done in its longest pauses.
"""

import hashlib
import math
import os
import re
from collections import deque
from collections.abc import Collection, Iterable, Sequence

from bidwire_shared.files.safe_paths import Entry, changed_ns, inode_of

# A folder that stands still for the job's interval is at rest, but within these bounds.
_LEAST_QUIET_S, _MOST_QUIET_S = 1.0, 10.0
# For how many quiet times the pauses are remembered.
_MEMORY = 3
_OF_LONGEST_PAUSE = 0.6
# In a smaller folder, no file takes a second to gather before it is written.
_SMALL_BYTES = 16 * 2**20
# A shorter pause counts only if the files before it were written in a much shorter time still.
_BRIEF_S = 0.25
# A write within one step of the file system's clock leaves no trace. Some count in whole seconds.
_FINE_TICK_S, _COARSE_TICK_S = 0.025, 2.1
# Changes to a file that are closer than this may be parts of one write.
_ONE_WRITE_NS = 50_000_000
_LOG = re.compile(
    r".*(\.log|\.wandb|tfevents.*)"
    r"|(.*[._-])?(logs?|metrics|history|events|std(out|err))([._-]?\d+)?(\.(txt|csv|tsv|jsonl|out))?",
    re.IGNORECASE,
)


def digest(entries: Iterable[Entry]) -> str:
    """Is another once any of them has changed."""
    found = hashlib.sha256()
    for entry in entries:
        found.update(os.fsencode(f"{entry.name}\0{entry.kind}\0{entry.size}\0{entry.source}\0") + entry.stamp)
    return found.hexdigest()


def state_digest(state: Sequence[Entry]) -> str:
    """Empty where there is no file."""
    return digest(state) if any(entry.stamp for entry in state) else ""


def _is_named_as_log(name: str) -> bool:
    return bool(_LOG.fullmatch(name.rpartition("/")[2]))


def _unnumbered(name: str) -> str:
    """Its numbers may count the steps."""
    return re.sub(r"\d+", "", name)


class Rest:
    """`state` has the entries of the last look but the logs: files that are named so, and only ever grow.

    Any start of a log is as good as another, so a log may be open and growing while the folder is at rest.
    """

    def __init__(self, interval_s: float, entries: Sequence[Entry], now: float) -> None:
        self.quiet_s = min(max(interval_s, _LEAST_QUIET_S), _MOST_QUIET_S)
        # Writing that goes on for longer is not one checkpoint of many files.
        self._longest_round_s = max(interval_s, _MEMORY * self.quiet_s)
        self._all = {entry.name: entry for entry in entries}
        self._not_logs: set[str] = set()
        self._written: set[str] = set()
        self.state = self.without_logs(entries)
        # When the state was first seen and last seen, and the last look before it.
        self._since = self._looked = self._before = now
        # Since when it has been changing with no quiet time, and whether a file was written twice in that.
        self._first_change = math.inf
        self._has_cycled = False
        # When each pause ended and at most how long it was. Only those that are longer than all later ones.
        self._pauses: deque[tuple[float, float]] = deque()
        self._longest_short_pause = 0.0
        # For each file that was the last to be written before one of the longest pauses, when that ended.
        self._closers: dict[str, float] = {}

    def without_logs(self, entries: Iterable[Entry]) -> list[Entry]:
        return [e for e in entries if not e.stamp or e.name in self._not_logs or not _is_named_as_log(e.name)]

    def see(self, entries: Sequence[Entry], now: float) -> bool:
        """Whether the state has changed. `now` is from before the look."""
        earlier, self._all = self._all, {entry.name: entry for entry in entries}
        if self.still_s >= self.quiet_s:
            self._first_change, self._has_cycled, self._written = math.inf, False, set()
            self._pauses.clear()
        for entry in entries:
            if entry.stamp and entry != (old := earlier.get(entry.name)):
                self._note_write(entry, old if old and old.stamp else None)
        if gone := self._written - self._all.keys():
            # A script that keeps only its last few steps.
            kinds = {_unnumbered(name) for name in self._written - gone}
            self._has_cycled |= any(_unnumbered(name) in kinds for name in gone)
            self._written -= gone
        self._not_logs &= self._all.keys()
        state = self.without_logs(entries)
        if changed := state != self.state:
            if self._first_change < now:
                self._add_pause(min(now - self._before, _gap_s(self.state, state)), now)
            self._first_change = min(self._first_change, now)
            self.state, self._before, self._since = state, self._looked, now
        self._looked = now
        return changed

    def _note_write(self, entry: Entry, old: Entry | None) -> None:
        if old and entry.size > old.size and inode_of(entry) == inode_of(old):
            return
        if old:
            self._not_logs.add(entry.name)
            is_apart = changed_ns(entry) - changed_ns(old) > _ONE_WRITE_NS
            self._has_cycled |= is_apart and entry.name in self._written
        self._written.add(entry.name)

    def was_open(self, name: str) -> None:
        """The file is still being written, however long ago it last changed."""
        self._written.discard(name)
        self._before = self._since = self._looked

    def _add_pause(self, pause_s: float, now: float) -> None:
        while self._pauses and self._pauses[-1][1] <= pause_s:
            self._pauses.pop()
        self._pauses.append((now, pause_s))
        forgotten = now - _MEMORY * self.quiet_s
        while self._pauses[0][0] < forgotten:
            self._pauses.popleft()
        self._closers = {name: at for name, at in self._closers.items() if at >= forgotten}
        if pause_s >= _OF_LONGEST_PAUSE * self._pauses[0][1]:
            self._closers[self._last_written()] = now
        if pause_s < self.quiet_s:
            self._longest_short_pause = max(self._longest_short_pause, pause_s)

    def _last_written(self) -> str:
        _, name = max(
            ((changed_ns(entry), entry.name) for entry in self.state if entry.stamp), default=(0, "")
        )
        return _unnumbered(name)

    @property
    def still_s(self) -> float:
        return self._looked - self._since

    def is_at_rest(self) -> bool:
        """Provided that no file is open for writing."""
        still_s = self.still_s
        if still_s < self.quiet_s:
            has_rhythm = self._has_cycled or self._looked > self._first_change + self._longest_round_s
            if not (has_rhythm and self._pauses) or still_s < _OF_LONGEST_PAUSE * self._pauses[0][1]:
                return False
            # Or else the writer is held up amid its files.
            if self._last_written() not in self._closers:
                return False
        times = [changed_ns(entry) for entry in self.state if entry.stamp]
        if still_s < (_FINE_TICK_S if any(at % 10**9 for at in times) else _COARSE_TICK_S):
            return False
        return still_s >= _BRIEF_S or still_s > 2 * _last_round_s(times)

    @property
    def stop_quiet_s(self) -> float:
        """Less may do where we end the task. A crash mostly comes amid a save, but a stop at any moment."""
        return _LEAST_QUIET_S if sum(entry.size for entry in self.state) < _SMALL_BYTES else self.quiet_s

    def may_be_stopped(self) -> bool:
        return self.still_s >= max(self.stop_quiet_s, 2 * self._longest_short_pause) or self.is_at_rest()


def _gap_s(before: Sequence[Entry], after: Sequence[Entry]) -> float:
    """At most how long no file was written between two states. Unlike the looks, this is never late."""
    known = set(before)
    last = max((changed_ns(entry) for entry in before if entry.stamp), default=math.inf)
    first = min((changed_ns(entry) for entry in after if entry.stamp and entry not in known), default=-1)
    return (first - last) / 1e9 if first >= last else math.inf


def _last_round_s(times: Collection[int]) -> float:
    """How long the writing took that ended last, from the files' change times."""
    newest = earliest = max(times)
    for at in sorted(times, reverse=True):
        if earliest - at > _BRIEF_S * 2e9:
            break
        earliest = at
    return (newest - earliest) / 1e9
