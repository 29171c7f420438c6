"""Reads Slurm's sizes and moments, and writes its durations."""

import contextlib
import re
from datetime import date, datetime, time, timedelta

from bidwire.slurm.runtime.arguments import Option

_SIZE = re.compile(r"([0-9]{1,15})(?:([KMGT])B?)?", re.IGNORECASE)
_FROM_NOW = re.compile(r"now(?:([+-][0-9]{1,9})\s*(second|minute|hour|day|week|)s?)?")
_NAMED_HOURS = {"midnight": 0, "elevenses": 11, "noon": 12, "fika": 15, "teatime": 16}
_TIME_OF_DAY = re.compile(
    r"(?:\A|[t\s-])([0-9]{1,2})(?:(?::([0-9]{2}))(?::([0-9]{2}))?|(?=\s*[ap]m))\s*([ap]m)?\Z"
)
_DATES = ("%Y-%m-%d", "%m/%d/%y", "%m.%d.%y", "%m%d%y")


def mebibytes(option: Option) -> int:
    if not (found := _SIZE.fullmatch(option.value)):
        raise option.refusal("write a whole number of MiB, or one with K, M, G or T, as in 32G")
    return -(-(int(found[1]) << 10 * "KMGT".index((found[2] or "M").upper())) // 1024)


def moment(option: Option, *, looks_back: bool = False) -> datetime:
    """Local. A time of day that has passed is tomorrow's, unless the command `looks_back`."""
    with contextlib.suppress(ValueError, OverflowError):
        found = _moment(option.value.strip().lower(), datetime.now(), looks_back)
        if 1970 < found.year < 2200:
            return found
    raise option.refusal("write 2026-03-01T14:30, 14:30, tomorrow or now+2hours")


def _moment(text: str, now: datetime, looks_back: bool) -> datetime:
    if found := _FROM_NOW.fullmatch(text):
        return now + timedelta(**{f"{found[2] or 'second'}s": int(found[1] or 0)})
    for name, hour in _NAMED_HOURS.items():
        text = text.replace(name, f"{hour}:00")
    of_day = time()
    if found := _TIME_OF_DAY.search(text):
        hour = int(found[1]) % 12 + 12 * (found[4] == "pm") if found[4] else int(found[1])
        text, of_day = text[: found.start()].strip(), time(hour, int(found[2] or 0), int(found[3] or 0))
    if text in ("today", "tomorrow") or (found and not text):
        is_tomorrow = text == "tomorrow" or (not text and not looks_back and of_day < now.time())
        return datetime.combine(date.today() + timedelta(is_tomorrow), of_day)
    if re.fullmatch(r"[0-9]{2}([/.]?)[0-9]{2}", text):
        day = datetime.combine(date(now.year, int(text[:2]), int(text[-2:])), of_day)
        return day.replace(year=now.year + 1) if day.date() < now.date() and not looks_back else day
    for form in _DATES:
        with contextlib.suppress(ValueError):
            return datetime.combine(datetime.strptime(text, form), of_day)
    raise ValueError(text)


def write_duration(seconds: float, *, short: bool = False) -> str:
    """`1-02:03:04` and `00:03:04`, or in squeue's `short` form `3:04`."""
    minutes, second = divmod(max(int(seconds), 0), 60)
    hours, minute = divmod(minutes, 60)
    days, hour = divmod(hours, 24)
    if days or not short:
        return f"{days}-" * bool(days) + f"{hour:02}:{minute:02}:{second:02}"
    return f"{hour}:{minute:02}:{second:02}" if hour else f"{minute}:{second:02}"
