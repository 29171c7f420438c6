"""Reads the value of one field, whether it comes from a file, a flag or Python."""

import datetime
import numbers
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple, TypeVar, get_args

from bidwire_shared.errors import InputError
from bidwire_shared.model.job import ENGINES, MAX_DEPENDENCIES, StopSignal
from bidwire_shared.model.job_check import parse_version
from bidwire_shared.model.selectors import parse_selectors
from bidwire_shared.model.units import parse_duration, quoted
from bidwire_shared.model.webhook import parse_webhook

MAX_NAME_LENGTH = 253
MAX_GPU_MODELS = 64

T = TypeVar("T")

_WHOLE_NUMBER = re.compile(r"([+-]?[0-9]{1,30}(?:_[0-9]{1,30}){0,9})(?:\.0)?")


class NullWord(str):
    """YAML's `null`, `~` or nothing. It leaves a field unset, but in a command or env it is plain text."""


class LocalPath(NamedTuple):
    """A path whose meaning depends on other fields: as it was typed, and the folder that it starts at."""

    typed: str
    folder: str


@contextmanager
def inside(where: str) -> Iterator[None]:
    """Put the place before the message of an error."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{where}: {error}") from None


def is_unset(value: object) -> bool:
    return value is None or isinstance(value, NullWord)


def kind_of(value: object) -> str:
    if is_unset(value):
        return "nothing"
    if isinstance(value, Mapping):
        return "a map"
    if isinstance(value, list | tuple):
        return "a list"
    return "a single value" if isinstance(value, str | int | float) else f"a {type(value).__name__}"


def suggestion(word: str, choices: Sequence[str], otherwise: str = "") -> str:
    import difflib

    close = difflib.get_close_matches(word[:100], choices, 1)
    return f"did you mean {close[0]!r}?" if close else otherwise or f"use one of: {', '.join(choices)}"


def entries(value: object, keys: Sequence[str]) -> dict[str, object]:
    """The entries of a map that may have only these keys, in any letter case. Unset ones are left out."""
    if not isinstance(value, Mapping):
        raise InputError(f"expected a map with the keys {', '.join(keys)}, but found {kind_of(value)}")
    found: dict[str, object] = {}
    for typed, item in value.items():
        key = str(typed).strip(" ").lower()
        if key not in keys:
            raise InputError(f"unknown key {quoted(str(typed))}: {suggestion(key, keys)}")
        if key in found:
            raise InputError(f"duplicate key {quoted(str(typed))}: remove one of the two")
        found[key] = item
    return {key: item for key, item in found.items() if not is_unset(item)}


def absolute(path: str, folder: str) -> str:
    try:
        path = os.path.expanduser(path)
        return path if os.path.isabs(path) else os.path.abspath(os.path.join(folder, path))
    except (OSError, ValueError) as error:
        raise InputError(f"cannot resolve {quoted(path)} ({error}): give a full path") from None


def local_path(value: object, folder: str) -> LocalPath:
    return LocalPath(text(value), folder)


def text(value: object) -> str:
    if isinstance(value, str):
        return str(value)
    if isinstance(value, bool):
        return "true" if value else "false"
    if isinstance(value, int) and value.bit_length() > 4096:
        raise InputError("the number is too long: put it in quotes")
    if isinstance(value, numbers.Number):
        return str(value)
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    fix = ": put text that has brackets, braces or ': ' in quotes" if isinstance(value, dict | list) else ""
    raise InputError(f"expected text or a number, but found {kind_of(value)}{fix}")


def parsed_by(parse: Callable[[str], T]) -> Callable[[object], T]:
    return lambda value: parse(text(value))


def or_none(read: Callable[[object], T], none: T) -> Callable[[object], T]:
    """Also accept the word `none`, with which a flag lifts a limit that the file sets."""
    return lambda value: none if isinstance(value, str) and value.strip().lower() == "none" else read(value)


def one_of(*choices: str) -> Callable[[object], str]:
    def read(value: object) -> str:
        word = text(value).strip().lower()
        if word not in choices:
            raise InputError(f"{quoted(text(value))} is not supported: {suggestion(word, choices)}")
        return word

    return read


def boolean(value: object) -> bool:
    word = text(value).strip().lower()
    if word not in ("true", "yes", "on", "1", "false", "no", "off", "0"):
        raise InputError(f"{quoted(text(value))} is neither true nor false: write one of the two")
    return word in ("true", "yes", "on", "1")


def engine(value: object) -> str:
    if text(value).strip().lower() in ("docker", "podman"):
        raise InputError(
            f"{quoted(text(value))} is not an engine's name: write container, or give just an image"
        )
    return one_of(*ENGINES)(value)


def whole_number(least: int, most: int) -> Callable[[object], int]:
    def read(value: object) -> int:
        match = _WHOLE_NUMBER.fullmatch(text(value).strip())
        if not match:
            raise InputError(f"{quoted(text(value))} is not a whole number: write one from {least} to {most}")
        number = int(match[1])
        if number > most:
            raise InputError(f"{number:,} is above the limit of {most:,}")
        if number < least:
            raise InputError(f"{number:,} is too small: the least is {least:,}")
        return number

    return read


def name(value: object) -> str:
    # A name is typed again later, and nobody types the no-break space that was pasted from a page.
    typed = text(value).replace("\xa0", " ").strip()
    if len(typed) > MAX_NAME_LENGTH:
        raise InputError(f"{quoted(typed)} is longer than the limit of {MAX_NAME_LENGTH} characters")
    return typed


def duration(value: object) -> float:
    if isinstance(value, datetime.timedelta):
        value = f"{value.total_seconds()}s"
    return parse_duration(text(value))


def version(value: object) -> str:
    if typed := name(value):
        parse_version(typed)
    return typed


def webhook(value: object) -> str:
    parse_webhook(address := text(value).strip())
    return address


def items(value: object) -> Sequence[object]:
    """One value stands for a list of one."""
    return value if isinstance(value, list | tuple) else [value]


def texts(value: object) -> tuple[str, ...]:
    return tuple(map(text, items(value)))


def names(value: object) -> tuple[str, ...]:
    return tuple(dict.fromkeys(name for item in texts(value) for name in item.replace(",", " ").split()))


def dependencies(value: object) -> tuple[str, ...]:
    """In Python, a job's handle or status stands for its id."""
    names = tuple(dict.fromkeys(name(getattr(item, "id", item)) for item in items(value)))
    if len(names) > MAX_DEPENDENCIES:
        raise InputError(f"{len(names):,} jobs are above the limit of {MAX_DEPENDENCIES:,}")
    return names


def command(value: object) -> str | tuple[str, ...]:
    """Text is for a shell, and a list is a program with its arguments."""
    return texts(value) if isinstance(value, list | tuple) else text(value)


def selectors(value: object) -> str:
    if isinstance(value, Mapping):
        raise InputError("expected text, but found a map: write it as zone=eu, disk=ssd")
    joined = ", ".join(filter(None, map(str.strip, texts(value))))
    parse_selectors(joined)
    return joined


def gpu_models(value: object) -> tuple[str, ...]:
    models = tuple(name(model) for item in texts(value) for model in item.split(",") if model.strip())
    if len(models) > MAX_GPU_MODELS:
        raise InputError(f"{len(models):,} models are above the limit of {MAX_GPU_MODELS}")
    return models


def stop_signal(value: object) -> str:
    """Of the numbers, only those that mean the same on every system."""
    typed = text(value).strip().upper().removeprefix("SIG")
    name = {"1": "HUP", "2": "INT", "3": "QUIT", "6": "ABRT", "9": "KILL", "14": "ALRM", "15": "TERM"}.get(
        typed, typed
    )
    if name not in get_args(StopSignal):
        raise InputError(
            f"{quoted(text(value))} is not a signal to stop with: use {', '.join(get_args(StopSignal))}"
        )
    return name


def outputs(value: object) -> tuple[str, ...]:
    if pattern := next((path for path in texts(value) if "*" in path), None):
        raise InputError(f"{quoted(pattern)} is a pattern, and an output is a name: name the files' folder")
    return texts(value)
