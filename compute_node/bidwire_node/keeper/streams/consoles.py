"""The keeper's hold on a task's terminal or standard input, which outlasts any client and any agent."""

import contextlib
import math
import os
import re
import selectors
import signal
import time
from collections.abc import Callable

from bidwire_node.keeper.processes.stdio import resize
from bidwire_node.keeper.streams.caller import Caller
from bidwire_node.keeper.streams.calls import Accepted, Attach, Finished

# What a client that attaches is shown again.
_RECENT_BYTES = 128 * 1024
# The task waits while its client is this far behind. A small backlog lets Ctrl-C show at once.
_BACKLOG_BYTES = 16 * 1024
# Whoever starts a task mostly attaches at once, and should miss none of its output.
_FIRST_VIEWER_S = 10.0
FIRST_INPUT_S = 600.0
# Questions to the terminal. Shown again, they would be answered again, and the answers taken for keys.
_QUESTIONS = re.compile(
    rb"\x1b(?:\[(?:[>=]?0?c|\??[56]n|\??\d+\$p|>0?q|\?u|\?\d+m|(?:1[1-9]|2[01])t)"
    rb"|\][\d;a-z]*;\?(?:\x07|\x1b\\)|P[+$]q[^\x1b]*\x1b\\)"
)


class Input:
    """The end of the task's input pipe. It stays open until a client has sent all, so no cut passes for that.

    `due_at` is when the task fails for want of a client.
    """

    def __init__(self, fd: int) -> None:
        self.due_at = time.monotonic() + FIRST_INPUT_S
        self._fd: int | None = fd
        self._caller: Caller | None = None

    def attach(self, caller: Caller, on_cut: Callable[[], None]) -> None:
        if self._caller or self._fd is None:
            return caller.finish(Finished(None, "input_taken", "has had its input from another client"))
        self._caller, self.due_at = caller, math.inf
        caller.on_call, caller.on_gone = lambda *_: self.close(Finished()), on_cut
        return caller.accept(Accepted((0,)), [self._fd])

    def close(self, finished: Finished) -> None:
        if self._fd is not None:
            os.close(self._fd)
            self._fd = None
        if self._caller:
            self._caller.finish(finished)


class Screen:
    """A task's terminal. What its log reads there is also shown to one client, through a pipe.

    `held` is the task's own side, so that the terminal never reads as closed while the task runs.
    """

    def __init__(self, keyboard: int, held: int, selector: selectors.BaseSelector) -> None:
        self._keyboard, self._held, self._selector = keyboard, held, selector
        self._recent = bytearray()
        self._total = 0
        self._waits_until = time.monotonic() + _FIRST_VIEWER_S
        self._viewer: _Viewer | None = None
        self._was_attached = False

    @property
    def is_full(self) -> bool:
        if self._viewer:
            return len(self._viewer.backlog) >= _BACKLOG_BYTES
        return self._total >= _BACKLOG_BYTES and time.monotonic() < self._waits_until

    def show(self, chunk: bytes) -> None:
        self._total += len(chunk)
        self._recent += chunk
        del self._recent[:-_RECENT_BYTES]
        if self._viewer:
            self._viewer.show(chunk)

    def attach(self, caller: Caller, call: Attach, on_room: Callable[[], None]) -> None:
        """`on_room` is called when it may be full no longer. Raises OSError."""
        reader, writer = os.pipe()
        if self._viewer:
            self._viewer.caller.finish(Finished(None, "taken_over", "now has another client on its terminal"))
            self._viewer.close()
        replay = bytes(self._recent)
        if call.seen is not None:
            replay = replay[max(len(replay) - (self._total - call.seen), 0) :]
        elif self._was_attached:
            replay = _QUESTIONS.sub(b"", replay)
        if call.terminal:
            resize(self._keyboard, call.terminal)
        if self._was_attached:
            # So that the likes of vim draw themselves again.
            with contextlib.suppress(OSError):
                if (group := os.tcgetpgrp(self._keyboard)) > 1:
                    os.killpg(group, signal.SIGWINCH)

        def detach() -> None:
            viewer.close()
            self._viewer = None
            on_room()

        for fd in reader, writer:
            os.set_blocking(fd, False)
        self._viewer = viewer = _Viewer(caller, writer, self._selector, on_room)
        self._was_attached, self._waits_until, caller.on_gone = True, 0.0, detach
        caller.accept(Accepted((0, 1), True, self._total - len(replay)), [self._keyboard, reader])
        os.close(reader)
        viewer.show(replay)
        on_room()

    def close(self, finished: Finished) -> None:
        """The task has ended. Its client still gets the last of its output."""
        os.close(self._keyboard)
        os.close(self._held)
        if self._viewer:
            self._viewer.finished = finished
            self._viewer.show(b"")


class _Viewer:
    def __init__(
        self, caller: Caller, pipe: int, selector: selectors.BaseSelector, on_room: Callable[[], None]
    ) -> None:
        self.caller = caller
        self.backlog = bytearray()
        self.finished: Finished | None = None
        self._pipe, self._selector, self._on_room = pipe, selector, on_room
        self._watched = False

    def show(self, chunk: bytes) -> None:
        if self._pipe < 0:
            return
        self.backlog += chunk
        try:
            del self.backlog[: os.write(self._pipe, self.backlog)]
        except BlockingIOError:
            pass
        except OSError:  # The agent has left, as the caller is about to show.
            self.backlog.clear()
        self._watch(bool(self.backlog))
        if self.finished and not self.backlog:
            self.close()
            self.caller.finish(self.finished)

    def close(self) -> None:
        if self._pipe >= 0:
            self._watch(False)
            os.close(self._pipe)
            self._pipe = -1

    def _watch(self, wanted: bool) -> None:
        if wanted and not self._watched:
            self._selector.register(self._pipe, selectors.EVENT_WRITE, self._writable)
        elif self._watched and not wanted:
            self._selector.unregister(self._pipe)
        self._watched = wanted

    def _writable(self) -> None:
        self.show(b"")
        self._on_room()
