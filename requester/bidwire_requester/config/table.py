"""Reads one table of the requester's configuration, naming the key at fault."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Annotated, Any, TypeVar

import msgspec

from bidwire_shared.errors import InputError
from bidwire_shared.model.units import exact_duration, parse_duration, quoted
from bidwire_shared.text import printable

T = TypeVar("T")
Reader = Callable[[object], Any]

_MAX_DURATION_S = 100 * 365 * 86400.0  # JetStream holds an age in 64 bits of nanoseconds.


class BadKey(InputError):
    """`path` grows as the error passes out through the tables."""

    def __init__(self, path: str, problem: str) -> None:
        super().__init__(f"{path}: {problem}")
        self.path, self.problem = path, problem


@contextmanager
def at_key(key: str) -> Iterator[None]:
    key = printable(key[:100])
    try:
        yield
    except BadKey as error:
        raise BadKey(f"{key}.{error.path}", error.problem) from None
    except InputError as error:
        raise BadKey(key, error.message) from None


def key_of(typed: str) -> str:
    return typed.strip().lower().replace("-", "_")


def closest(key: str, among: Iterable[str]) -> str | None:
    from difflib import get_close_matches

    return next(iter(get_close_matches(key[:100], among, n=1)), None)


def read_table(value: object, readers: Mapping[str, Reader]) -> dict[str, Any]:
    """What each key's reader makes of its value. Keys ignore letter case, and `-` is `_`."""
    found: dict[str, Any] = {}
    for typed, item in table(value).items():
        key = key_of(typed)
        if key not in readers:
            close = closest(key, readers)
            fix = f"did you mean {close}?" if close else f"the keys are {', '.join(readers)}"
            raise InputError(f"unknown key {quoted(typed)}: {fix}")
        if key in found:
            raise InputError(f"{key} is set twice: keep one")
        with at_key(key):
            found[key] = readers[key](item)
    return found


def converted(value: object, kind: type[T], what: str) -> T:
    """`what` tells the user what to write, which msgspec's own message does not."""
    try:
        return msgspec.convert(value, kind, strict=False)
    except msgspec.ValidationError:
        raise InputError(f"write {what}") from None


def table(value: object) -> dict[str, object]:
    return converted(value, dict[str, object], "a table: a [header] in single brackets, or { key = value }")


def whole(least: int, most: int, value: object) -> int:
    bounded: Any = Annotated[int, msgspec.Meta(ge=least, le=most)]
    typed = str(value).strip()
    if typed.endswith(".000"):
        raise InputError(f"{quoted(typed)} could mean thousands: write it without the dot")
    return int(converted(typed, bounded, f"a whole number from {least} to {most:,}"))


def duration(least_s: float, value: object) -> float:
    seconds = parse_duration(str(value))
    if not least_s <= seconds <= _MAX_DURATION_S:
        raise InputError(f"it must be from {exact_duration(least_s)} to {exact_duration(_MAX_DURATION_S)}")
    return seconds


def boolean(value: object) -> bool:
    return converted(str(value).strip(), bool, "true or false")


def text(value: object) -> str:
    if not isinstance(value, str) or not value.strip() or "\0" in value:
        raise InputError("write some text in quotes")
    return value.strip()


def texts(value: object) -> tuple[str, ...]:
    """One text counts as a list of one."""
    return tuple(map(text, value if isinstance(value, list) else [value]))


def text_table(value: object) -> dict[str, str]:
    found = {}
    for key, item in table(value).items():
        with at_key(key):
            if not isinstance(item, str | int) or "\0" in f"{key}{item}":
                dotted = ", and a key with a dot in it too" if isinstance(item, dict) else ""
                raise InputError(f"write the value in quotes{dotted}")
            found[key] = str(item).lower() if isinstance(item, bool) else str(item)
    return found
