"""Reads when a job is to start: `at` and `cron`. A time without a zone is the caller's."""

import contextlib
import re
from datetime import UTC, date, datetime, time, timedelta

from bidwire.jobfile.values import duration, name, text
from bidwire_shared.errors import InputError
from bidwire_shared.model.units import parse_duration, quoted
from bidwire_shared.wire import MAX_SECONDS

_DELAY = re.compile(r"(?:now\s*\+|\+|in\s)?\s*(.*)", re.DOTALL)
_TIME_OF_DAY = re.compile(r"(today|tomorrow|)\s*(?:at\s)?\s*([0-9]{1,2})(:[0-9]{2}(?::[0-9]{2})?)")
_FORM = "write 2026-03-01T14:30, a time of day (14:30, tomorrow 9:00), or a delay (+2h)"


def start_time(value: object) -> float:
    """In seconds since the Unix epoch."""
    now, typed = datetime.now(), ""
    with contextlib.suppress(ValueError, OverflowError, InputError):
        if isinstance(value, timedelta):
            return round(now.timestamp() + duration(value), 3)
        typed = text(value).strip().lower()
        if 0 < (seconds := _moment(typed, now)) <= MAX_SECONDS:
            return round(seconds, 3)  # What `write_time` can write.
    raise InputError(f"{quoted(typed or str(value))} is not a time: {_FORM}")


def _moment(typed: str, now: datetime) -> float:
    if typed in ("now", "tomorrow"):
        return now.timestamp() if typed == "now" else _moment("tomorrow 0:00", now)
    if found := _TIME_OF_DAY.fullmatch(typed):
        of_day = time.fromisoformat(found[2].zfill(2) + found[3])
        is_tomorrow = found[1] == "tomorrow" or (not found[1] and of_day < now.time())
        return datetime.combine(date.today() + timedelta(is_tomorrow), of_day).timestamp()
    if re.match("[0-9]{4}-[0-9]{2}-", typed):
        return datetime.fromisoformat(re.sub(r"\s*utc\Z", "z", typed).upper()).timestamp()
    return now.timestamp() + parse_duration(_DELAY.sub(r"\1", typed, count=1))


def write_time(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat()


def cron_line(value: object) -> str:
    """With its zone, so that it does not change its meaning with the machine that reads it."""
    from tzlocal import get_localzone_name

    from bidwire_shared.model.cron import ZONE_PREFIX, next_firing

    line = re.sub(r"(?i)\A(CRON_)?TZ=", ZONE_PREFIX, " ".join(name(value).split()))
    if not line.startswith(ZONE_PREFIX):
        try:
            line = f"{ZONE_PREFIX}{get_localzone_name() or 'UTC'} {line}"
        except (LookupError, ValueError):
            raise InputError(f"cannot tell this machine's time zone: start with {ZONE_PREFIX}ZONE") from None
    next_firing(line, 0)
    return line
