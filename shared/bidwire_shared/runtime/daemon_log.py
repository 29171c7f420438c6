"""The daemons' log: structlog to stderr, as text for a terminal or as JSON lines.

Until `configure_logging` is called, only errors are written and structlog is not even imported. That
keeps a cluster that runs inside a command quiet, and quick to start.
"""

import atexit
import json
import logging
import os
import sys
from collections.abc import Callable, MutableMapping
from datetime import UTC, datetime
from functools import partial
from types import SimpleNamespace
from typing import Any, Literal

import msgspec

from bidwire_shared.protocol.auction_views import BidEvent
from bidwire_shared.protocol.bid_line import bid_details
from bidwire_shared.runtime.log_writer import LogWriter
from bidwire_shared.text import printable

LogFormat = Literal["text", "json"]
Entry = MutableMapping[str, Any]

_STDERR = 2
_COLOURS = {"warning": 33, "error": 31, "declined": 33, "no_reply": 33, "gap": 31, "bid": 36, "awarded": 32}
_to_json = json.JSONEncoder(separators=(",", ":"), default=str).encode

_structlog: Any = None
_writer: LogWriter | None = None
_bid_line: Callable[[BidEvent], str] = str


class Logger:
    """An event is a few fixed words, and the fields carry the particulars."""

    def info(self, event: str, /, **fields: object) -> None:
        if _structlog:
            _structlog.info(event, **fields)

    def warning(self, event: str, /, **fields: object) -> None:
        if _structlog:
            _structlog.warning(event, **fields)

    def error(self, event: str, /, **fields: object) -> None:
        if _structlog:
            _structlog.error(event, **fields)
        else:
            traceback = bool(fields.pop("exc_info", False))
            logging.getLogger("bidwire").error("bidwire: %s", _words(event, fields), exc_info=traceback)

    def exception(self, event: str, /, **fields: object) -> None:
        """An error with the traceback of the exception being handled."""
        self.error(event, **fields, exc_info=True)


log = Logger()


def log_bid(event: BidEvent) -> None:
    """There are several for each task, so they go past structlog."""
    if _writer:
        _writer.write(partial(_bid_line, event))


def fill_standard_streams() -> None:
    """Open any that the caller closed, or the next lock or socket would get its number and our log."""
    while (fd := os.open(os.devnull, os.O_RDWR)) <= _STDERR:
        os.set_inheritable(fd, True)
    os.close(fd)
    sys.stdin = sys.stdin or os.fdopen(0, closefd=False)
    sys.stdout = sys.stdout or os.fdopen(1, "w", closefd=False)
    sys.stderr = sys.stderr or os.fdopen(_STDERR, "w", closefd=False)


def configure_logging(log_format: LogFormat) -> None:
    global _structlog, _writer, _bid_line  # noqa: PLW0603
    fill_standard_streams()
    structlog = _import_structlog()
    render: Callable[[str, Entry], str] = _json_line
    _bid_line = _json_bid_line
    if log_format == "text":
        colour = os.isatty(_STDERR) and not os.environ.get("NO_COLOR")
        render, _bid_line = partial(_text_line, colour), partial(_text_bid_line, colour)
    flush_logs()
    _writer = LogWriter(_STDERR, lambda n: render("warning", {"event": "log lines dropped", "count": n}))
    atexit.register(_writer.close)
    _structlog = structlog.wrap_logger(
        SimpleNamespace(info=_writer.write, warning=_writer.write, error=_writer.write),
        processors=[structlog.processors.format_exc_info, lambda _, level, entry: render(level, entry)],
        wrapper_class=structlog.make_filtering_bound_logger(logging.INFO),
    ).bind()
    logging.basicConfig(handlers=[_LibraryHandler(logging.WARNING)], force=True)
    logging.captureWarnings(True)


def flush_logs() -> None:
    """Write the last lines. Exiting does this by itself, but exec does not."""
    if _writer:
        _writer.close()


class _LibraryHandler(logging.Handler):
    """Gives what asyncio and other libraries log the same form as our own lines."""

    def emit(self, record: logging.LogRecord) -> None:
        write = _structlog.error if record.levelno >= logging.ERROR else _structlog.warning
        write(record.getMessage(), library=record.name, exc_info=record.exc_info)


def _import_structlog() -> Any:
    # structlog imports rich if it can, for tracebacks that we do not use. That would cost every daemon
    # a tenth of a second and several MiB.
    hide_rich = "rich" not in sys.modules
    if hide_rich:
        sys.modules["rich"] = None  # type: ignore[assignment]
    try:
        import structlog
    finally:
        if hide_rich:
            del sys.modules["rich"]
    return structlog


def _json_line(level: str, entry: Entry) -> str:
    return _to_json({"level": level, "time": msgspec.to_builtins(datetime.now(UTC)), **entry})


def _json_bid_line(bid: BidEvent) -> str:
    return _to_json({"level": "info", **msgspec.to_builtins(bid)})


def _text_line(colour: bool, level: str, entry: Entry) -> str:
    traceback = entry.pop("exception", "")
    rest = _words(entry.pop("event"), entry)
    if traceback:
        rest += "".join(f"\n    {printable(line)}" for line in str(traceback).split("\n"))
    return _line(colour, datetime.now(), level, rest)


def _text_bid_line(colour: bool, bid: BidEvent) -> str:
    return _line(colour, bid.time.astimezone(), bid.event, bid_details(bid))


def _line(colour: bool, time: datetime, kind: str, rest: str) -> str:
    label = f"\x1b[{_COLOURS[kind]}m{kind:<8}\x1b[0m" if colour and kind in _COLOURS else f"{kind:<8}"
    return f"{time.isoformat(' ', 'milliseconds')[:23]} {label} {rest}"


def _words(event: str, fields: Entry) -> str:
    return printable("  ".join([event, *(f"{key}={_quoted(str(value))}" for key, value in fields.items())]))


def _quoted(value: str) -> str:
    """Quoted where it could otherwise pass for further fields."""
    plain = value and " " not in value and '"' not in value
    return value if plain else json.dumps(value, ensure_ascii=False)
