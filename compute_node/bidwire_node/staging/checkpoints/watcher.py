"""Watches a running task's checkpoint folder, and takes a snapshot whenever it is whole. For `as_task`.

It does so between the saves too, as far as that is cheap. A task that is killed amid a write then loses
only what came since its last whole state.
"""

import contextlib
import math
import time
from typing import NamedTuple

from bidwire_node.engines.rights import Rights, as_agent
from bidwire_node.keeper.end_marks import Mark, mark, marked_at
from bidwire_node.staging.checkpoints.open_files import OpenFiles
from bidwire_node.staging.checkpoints.rest import Rest, digest, state_digest
from bidwire_node.staging.checkpoints.saves_folder import Contents, Plan, SavesFolder, Snapshot
from bidwire_node.staging.checkpoints.snapshots import contents_of, take_snapshot
from bidwire_node.staging.checkpoints.source import Source
from bidwire_node.staging.checkpoints.spans import read_spans
from bidwire_node.staging.transfers import cause_of
from bidwire_shared.errors import BidwireError
from bidwire_shared.files import safe_paths
from bidwire_shared.files.safe_paths import Listing
from bidwire_shared.model.units import quoted
from bidwire_shared.runtime.threads import checkpoint

# Looking and copying each take at most one part in this many of the time, unless the interval asks for more.
_LEISURE = 20
_SHORTEST_WAIT_S, _LONGEST_WAIT_S, _STEP_S = 0.01, 0.5, 0.05
# The writer may have died just before a look, which the keeper then marks within this time.
_MARK_S = 0.5
_ROUNDING_S = 1e-6
# Across nodes, a member that is stopped first runs on so long, as another does that has just written.
_OUTLIVING_S = 1.0
# Changes that have found no whole moment for this many quiet times are reported.
_PATIENCE = 4


class Seen(NamedTuple):
    """What was seen of the folder before the task began to end, and whether its last state was whole."""

    rest: Rest | None = None
    is_whole: bool = False


def watch(rights: Rights, plan: Plan, saves: SavesFolder) -> Seen:
    """Returns once the task begins to end."""
    return _Watcher(rights, plan, saves).run()


def look_at(rights: Rights, plan: Plan) -> Contents:
    listing = _source(rights, plan).list()
    return contents_of(listing, Rest(plan.every_s, [], 0))


def is_still(rights: Rights, plan: Plan, snapshot: Snapshot) -> bool:
    """Whether the folder is as the snapshot lists it, but for logs that have grown."""
    rest = Rest(plan.every_s, snapshot.entries, 0)
    return not rest.see(_source(rights, plan).list().entries, 0)


def take_first(rights: Rights, plan: Plan, saves: SavesFolder) -> None:
    """Take a snapshot of the folder before its task starts, however little it holds."""
    source = _source(rights, plan)
    if take_snapshot(source, source.list(), Rest(plan.every_s, [], 0), plan, saves):
        saves.add_partial()


def take_last(rights: Rights, plan: Plan, saves: SavesFolder, seen: Seen, ending: Mark | None) -> bool:
    """Take a snapshot of the folder that nothing writes any more. False if it may be torn.

    `ending` is `ended` for a task that finished its work, and `obeyed` for one that was stopped.
    """
    source = _source(rights, plan)
    listing = source.list()
    rest, newest = seen.rest or Rest(plan.every_s, [], 0), _newest(plan, saves)
    is_as_seen = not rest.see(listing.entries, 0)
    contents = contents_of(listing, rest)
    if contents.everything == newest.everything or not _has_substance(plan, listing, rest, newest):
        return True
    is_known = is_as_seen and (seen.is_whole or contents.state == newest.state)
    # A handler that left the folder untouched has saved nothing, and may have cut a write short.
    has_saved = ending == "obeyed" and not is_as_seen and not _predates_stop(rest, plan, saves)
    if not (ending == "ended" or is_known or has_saved):
        return False
    if taken := take_snapshot(source, listing, rest, plan, saves, has_ended=True):
        with as_agent():
            saves.add_partial(_spared(plan))
    return taken


def _spared(plan: Plan) -> int:
    """Another rank may not have got as far as this one."""
    return 2 if plan.nodes > 1 else 0


def _predates_stop(rest: Rest, plan: Plan, saves: SavesFolder) -> bool:
    """Only a fresh folder is sure to have its times from the node's clock."""
    with as_agent():
        asked_at = marked_at(str(saves.path), "asked") or 0
    times = (safe_paths.changed_ns(entry) / 1e9 for entry in rest.state if entry.stamp)
    return plan.identity.fresh_folder and all(at < asked_at - _ROUNDING_S for at in times)


def _source(rights: Rights, plan: Plan) -> Source:
    return Source(rights, plan.staged.folder, plan.name, plan.identity.fresh_folder, plan.borrowed)


def _newest(plan: Plan, saves: SavesFolder) -> Contents:
    with as_agent(), contextlib.suppress(FileNotFoundError, IndexError):
        return Snapshot.read(saves.snapshots()[-1]).contents
    return plan.saved


def _has_substance(plan: Plan, listing: Listing, rest: Rest, newest: Contents) -> bool:
    """A folder that was emptied, or has only logs left, does not replace a save. A rank may write nothing."""
    if plan.nodes > 1 and listing.entries and (plan.identity.rank or not newest.state):
        return True
    files = rest.without_logs(listing.entries) if newest.state else listing.entries
    return any(entry.stamp for entry in files)


class _Watcher:
    def __init__(self, rights: Rights, plan: Plan, saves: SavesFolder) -> None:
        self._plan, self._saves, self._source = plan, saves, _source(rights, plan)
        self._name = quoted(plan.name, 200)
        self._newest, self._open_files = _newest(plan, saves), OpenFiles(plan.since_ticks)
        entries = []
        with contextlib.suppress(OSError, BidwireError):
            entries = self._source.list().entries
        self._rest = Rest(plan.every_s, entries, time.monotonic())
        self._state = state_digest(self._rest.state)
        # Of the present state: whether no file is open for writing, and since when it is known to be whole.
        self._is_closed, self._whole_at = False, math.inf
        # The snapshot in `saves.partial`, and when its folder was found whole. It waits for `_MARK_S`.
        self._pending: tuple[Contents, float] | None = None
        self._scan_at = self._copy_at = 0.0
        self._copied_at = self._unsaved_since = time.monotonic()
        self._obstacle = self._trouble = ""
        with as_agent():
            self._spans = read_spans(saves.path) if plan.nodes > 1 else None

    def run(self) -> Seen:
        if self._is_ending():
            return Seen()
        while not self._is_ending():
            began, spent_s = time.monotonic(), time.thread_time()
            try:
                listing = self._source.list()
                # Time spent waiting for the processor is no cost, but a file server's is.
                took_s = time.monotonic() - began
                wait_s = max((time.thread_time() - spent_s) * _LEISURE, took_s * (took_s > _STEP_S) * 4)
                if self._is_ending():
                    break
                self._look(listing, began)
                self._note_span(began)
            except (OSError, BidwireError) as error:
                self._obstacle, wait_s = f"cannot copy {self._name}: {cause_of(error)}", self._rest.quiet_s
                self._unsaved_since = -math.inf
            self._tell_trouble()
            self._answer_stop()
            self._wait(max(wait_s, min(max(self._rest.still_s / 4, _SHORTEST_WAIT_S), _LONGEST_WAIT_S)))
        return self._conclude()

    def _note_span(self, now: float) -> None:
        if spans := self._spans:
            spans.see(self._state, now)
            if self._whole_at < math.inf or self._state == self._newest.state:
                spans.note_whole()
            with as_agent():
                spans.write(self._saves.path)

    def _marked_at(self, what: Mark) -> float | None:
        with as_agent():
            return marked_at(str(self._saves.path), what)

    def _is_ending(self) -> bool:
        return bool(self._marked_at("asked") or self._marked_at("ended"))

    def _wait(self, wait_s: float) -> None:
        until = time.monotonic() + wait_s
        while (left_s := until - time.monotonic()) > 0 and not (wait_s > _STEP_S and self._is_ending()):
            checkpoint()
            time.sleep(min(left_s, _STEP_S))
            if left_s > _STEP_S and self._marked_at("wanted"):
                return

    def _answer_stop(self) -> None:
        if not (wanted_at := self._marked_at("wanted")):
            return
        if self._spans and time.time() < wanted_at + _OUTLIVING_S:
            return
        is_whole = self._state in ("", self._newest.state) or (
            self._is_closed and self._rest.may_be_stopped()
        )
        if is_whole or time.time() > wanted_at + self._rest.stop_quiet_s + 2 * _MARK_S:
            with as_agent():
                mark(str(self._saves.path), "ready")

    def _look(self, listing: Listing, now: float) -> None:
        rest = self._rest
        if changed := rest.see(listing.entries, now):
            self._state, self._is_closed, self._whole_at = state_digest(rest.state), False, math.inf
        # A later change shows that the writer outlived it.
        if self._pending and (changed or time.time() > self._pending[1] + _MARK_S):
            self._add_pending()
        if changed:
            self._obstacle = self._obstacle or self._never_rests()
            return
        newest = self._pending[0] if self._pending else self._newest
        if not _has_substance(self._plan, listing, rest, newest):
            self._obstacle = f"{self._name} is empty" if listing.entries else f"{self._name} is gone"
            return
        if self._state == newest.state:
            self._unsaved_since, self._obstacle = now, ""
            if now >= self._copied_at + self._plan.every_s and not self._pending:
                self._copied_at = now
                if digest(listing.entries) != newest.everything:
                    self._copy(listing, now)
            return
        is_wanted = now >= self._copy_at or bool(self._spans and self._marked_at("due"))
        if not self._is_closed:
            # What it finds holds only if the next look finds the same state.
            if now >= self._scan_at and (is_wanted or rest.still_s >= _MARK_S):
                self._scan()
        elif rest.is_at_rest():
            self._whole_at = min(self._whole_at, time.time())
            self._answer_stop()
            if is_wanted:
                self._copy(listing, now)

    def _never_rests(self) -> str:
        return (
            f"{self._name} never stands still for long enough to be whole: write it less often,"
            " and keep files that change all the time elsewhere"
        )

    def _scan(self) -> None:
        began, spent_s = time.monotonic(), time.thread_time()
        with as_agent():
            name = self._open_files.being_written(self._rest.state)
        self._scan_at = began + (time.thread_time() - spent_s) * _LEISURE
        # The end closes every file.
        self._is_closed = name is None and not self._is_ending()
        if name is not None:
            self._rest.was_open(name)
            self._obstacle = (
                f"the task keeps {quoted(name, 200)} in {self._name} open for writing: close it,"
                " keep it elsewhere, or end its name in .log if it is a log"
            )

    def _copy(self, listing: Listing, now: float) -> None:
        whole_at = time.time()
        try:
            if take_snapshot(self._source, listing, self._rest, self._plan, self._saves):
                self._pending = contents_of(listing, self._rest), whole_at
            else:
                self._obstacle = (
                    f"{self._name} changes again before a copy of it is done: write it less often"
                )
        finally:
            self._copied_at = time.monotonic()
            self._copy_at = now + min((self._copied_at - now) * _LEISURE, self._plan.every_s)

    def _add_pending(self) -> None:
        assert self._pending
        self._newest, self._pending = self._pending[0], None
        self._unsaved_since, self._obstacle = time.monotonic(), ""
        with as_agent():
            self._saves.add_partial(_spared(self._plan))

    def _tell_trouble(self) -> None:
        since = max(self._unsaved_since, self._copy_at) if self._unsaved_since > 0 else 0
        is_overdue = time.monotonic() > since + _PATIENCE * self._rest.quiet_s
        if (trouble := self._obstacle if is_overdue else "") != self._trouble:
            with as_agent():
                self._saves.write_trouble(trouble)
            self._trouble = trouble

    def _conclude(self) -> Seen:
        asked_at, ended_at = self._marked_at("asked"), self._marked_at("ended")
        was_asked = asked_at is not None and asked_at <= (ended_at or math.inf)
        alive_at = math.inf if was_asked else (ended_at or 0) - _MARK_S / 2
        if self._pending and self._pending[1] < alive_at:
            self._add_pending()
        with as_agent():
            safe_paths.remove_tree(self._saves.partial)
        if was_asked:
            return Seen(self._rest, self._is_closed and self._rest.may_be_stopped())
        return Seen(self._rest, self._whole_at < alive_at)
